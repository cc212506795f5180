"""For mkdocs: a link to a source file leads to a copy of it in the site."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

DOCS = Path(__file__).parent
OUTSIDE = re.compile(r"\]\(\.\./([^)#]+)\)")


def on_files(files: Any, config: Any) -> None:
    for target in {target for page in DOCS.glob("*.md") for target in OUTSIDE.findall(page.read_text())}:
        path = DOCS.parent / target
        text = "\n".join(sorted(entry.name for entry in path.iterdir())) if path.is_dir() else path.read_text()
        files.append(File.generated(config, f"source/{target}.txt", content=text))


def on_page_markdown(markdown: str, **_: Any) -> str:
    return OUTSIDE.sub(r"](source/\1.txt)", markdown)
