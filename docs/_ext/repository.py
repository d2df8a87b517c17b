"""Lets pages that are written to be read in the repository work on the site too."""

import re
from pathlib import Path

from sphinx.application import Sphinx

ROOT = Path(__file__).parents[2]
GENERATED = ROOT / "docs" / "generated"
# A site cannot link to a folder, so each of these gets a page with its files.
FOLDERS = {"examples": "*.py", "notebooks": "*.ipynb", "configs": "*.toml"}


def write_page(name: str, text: str) -> None:
    GENERATED.mkdir(exist_ok=True)
    (GENERATED / name).write_text(text, encoding="utf-8")


def _write_folder_pages(_: Sphinx) -> None:
    for folder, pattern in FOLDERS.items():
        parts = [f"# {folder.title()}"]
        for file in sorted((ROOT / folder).glob(pattern)):
            path, language = f"../../{folder}/{file.name}", file.suffix[1:]
            if language == "ipynb":
                parts.append(f"- [{file.name}]({path})")
            else:
                parts.append(f"## {file.name}")
                parts.append(f"```{{literalinclude}} {path}\n:language: {language}\n```")
        write_page(f"{folder}.md", "\n\n".join(parts) + "\n")


def _write_changelog(_: Sphinx) -> None:
    text = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    write_page("changelog.md", text.replace("](docs/", "](../"))


def _first_page() -> str:
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    rows = "".join(re.findall(r"^\| \[.*", readme, re.MULTILINE))
    pages = dict.fromkeys(re.findall(r"\]\(docs/([\w-]+)\.md\)", rows))
    contents = "\n".join([*pages, *(f"generated/{name}" for name in ("changelog", *FOLDERS))])
    text = re.sub(r"\]\((?!https?:|#)", "](../", readme).replace("](../docs/", "](")
    return f"{text}\n```{{toctree}}\n:hidden:\n\n{contents}\n```\n"


def _adapt(_: Sphinx, name: str, source: list[str]) -> None:
    text = _first_page() if name == "index" else source[0]
    text = text.replace("](../CHANGELOG.md)", "](generated/changelog.md)")
    source[0] = re.sub(rf"\]\(\.\./({'|'.join(FOLDERS)})/?\)", r"](generated/\1.md)", text)


def setup(app: Sphinx) -> None:
    app.connect("builder-inited", _write_folder_pages)
    app.connect("builder-inited", _write_changelog)
    app.connect("source-read", _adapt)
