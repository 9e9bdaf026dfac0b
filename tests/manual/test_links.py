"""Every link of the manual leads somewhere, and every page can be reached."""

import pytest

from tests.manual.pages import PAGES, anchors, links, tokens


def is_broken(name, link):
    path, _, anchor = link.partition("#")
    file = (PAGES[name].parent / path).resolve() if path else PAGES[name]
    return not file.exists() or bool(anchor and anchor not in anchors(file.stem))


@pytest.mark.parametrize("name", PAGES)
def test_links_and_anchors_exist(name):
    own = [link for link in links(name) if not link.startswith("https://")]

    assert [link for link in own if is_broken(name, link)] == []


def test_a_missing_file_and_a_missing_heading_are_seen():
    found = ["docs/methods.md#timing", "#limits", "docs/methods.md#timings", "docs/method.md"]

    assert [is_broken("README", link) for link in found] == [False, False, True, True]


def test_the_readme_lists_every_page():
    assert {f"docs/{name}.md" for name in PAGES if name != "README"} <= set(links("README"))


@pytest.mark.parametrize("name", PAGES)
def test_every_block_is_in_a_language_that_is_checked_or_is_plain_text(name):
    languages = {token.info for token in tokens(name) if token.type == "fence"}

    assert languages <= {"sh", "python", "yaml", "text", ""}
