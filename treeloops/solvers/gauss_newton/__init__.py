"""Levenberg-Marquardt and Newton: damped steps on a linear model of the residuals."""
