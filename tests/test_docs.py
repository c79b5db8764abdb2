"""The manual's links, its reference, and the README's loop."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import torch

import zeroshard

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = (ROOT / "docs/api.md").read_text(encoding="utf-8")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link, with the file and the anchor that it names."""
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        yield link, (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    broken = [link for link, to, anchor in links(page) if not to.exists() or (anchor and anchor not in anchors(to))]
    assert not broken


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert {page.resolve() for page in others} <= {to for _, to, _ in links(readme)}


@pytest.mark.parametrize("name", zeroshard.__all__)
def test_the_reference_has_every_name_argument_and_field(name):
    thing = getattr(zeroshard, name)
    if inspect.isfunction(thing):
        written = re.search(rf"(?:^|`|with ){name}\((.*?)\)", REFERENCE, re.S | re.M)[1]
        assert re.findall(r"(?:^|,)[\s*]*(\w+)", written) == list(inspect.signature(thing).parameters)
    else:
        fields = [field.name for field in dataclasses.fields(thing)] if dataclasses.is_dataclass(thing) else []
        assert [word for word in (name, *fields) if f"`{word}`" not in REFERENCE] == []


def run_readmes_loop(sharded):
    """With one seed the ranks draw the same batches, so the mean gradient is that of one process."""
    code = re.search(r"```python\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.S)[1].replace('"cuda"', '"emu"')
    torch.manual_seed(0)
    exec(code if sharded else re.sub(r".*# the one line", 'model.to("emu")', code), names := {})
    if sharded:
        assert zeroshard.stats(names["model"]).memory_savings > 0.4
    with torch.no_grad():
        return names["model"](names["batch"]).cpu()


def test_the_readmes_loop_trains_on_a_device_as_it_does_without_the_line(ranks):
    pool = ranks(2, device="emu")
    torch.testing.assert_close(pool.run(run_readmes_loop, True), pool.run(run_readmes_loop, False), rtol=0, atol=1e-4)
