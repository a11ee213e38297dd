import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parent.parent


def python_blocks(text):
    blocks = re.findall(r"^( *)```python\n(.*?)^\1```", text, re.M | re.S)
    return [textwrap.dedent(code) for _, code in blocks]
