"""The manual's links lead somewhere, and it explains every note that the code can give."""

import re

import pytest

from support.lab import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "compose/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    links = [link for link in re.findall(r"\]\(([^)\s]+)\)", prose_of(page)) if "://" not in link]
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in (ROOT / "docs").glob("*.md") if f"(docs/{page.name}" not in readme] == []


def test_every_note_is_explained():
    source = "\n".join(path.read_text() for path in (ROOT / "launcher").rglob("*.py"))
    codes = set(re.findall(r'\b(?:warning|info|Note)\(\s*"([a-z]+(?:-[a-z]+)*)",', source))
    manual = "\n".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert "shared-cpus" in codes
    assert sorted(code for code in codes if f"`{code}`" not in manual) == []
