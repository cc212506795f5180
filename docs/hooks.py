"""For mkdocs: a link to a source file leads to a copy of it in the site."""

import re
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File

DOCS = Path(__file__).parent


def links_out_of(page: str) -> re.Pattern[str]:
    """Match a page's links that leave docs/. The first group leads back to docs/, and the second on from the root."""
    to_docs = re.escape("../" * page.count("/"))
    return re.compile(rf"\]\(({to_docs})\.\./([^)#]+)\)")


def on_files(files: Any, config: Any) -> None:
    targets = set()
    for page in DOCS.rglob("*.md"):
        targets |= {target for _, target in links_out_of(page.relative_to(DOCS).as_posix()).findall(page.read_text())}
    for target in targets:
        path = DOCS.parent / target
        text = "\n".join(sorted(entry.name for entry in path.iterdir())) if path.is_dir() else path.read_text()
        files.append(File.generated(config, f"source/{target}.txt", content=text))


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    return links_out_of(page.file.src_uri).sub(r"](\1source/\2.txt)", markdown)
