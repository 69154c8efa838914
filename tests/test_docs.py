"""The examples in the README and the manual run as they are printed."""

import re
import runpy

import pytest
from helpers import ROOT


def output_of(page, capsys):
    text = (ROOT / page).read_text("utf-8")
    (example,) = re.findall(r"```python\n(import cliffless\n.*?)```", text, re.S)
    exec(compile(example, "model.py", "exec"), {})
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("README.md", "model.py:9: kernel applied: 1000 steps"),
        ("docs/loops.md", "reroll applied"),
        ("docs/kernels.md", "kernel applied"),
        ("docs/selection.md", "model.py:6: select applied: `sort` is used at 100 of 1,000,000"),
        ("docs/arrays.md", "array_ops applied: work on all pairs became one CPU kernel"),
        ("docs/slices.md", "batched_slice applied"),
        ("docs/cost.md", "Bytes accessed"),
        ("docs/whole-programs.md", "The results match."),
        ("docs/profiles.md", "Utilisation is"),
        ("docs/scale.md", "on each of 4 shards"),
    ],
)
def test_the_example_runs(page, printed, capsys):
    assert printed in output_of(page, capsys)


def test_the_example_script_goes_from_a_cliff_to_a_kernel(capsys):
    runpy.run_path(str(ROOT / "examples" / "track_a_tone.py"))["main"](2000)
    before, after = capsys.readouterr().out.split("track_hoisted: ")
    assert "kernels do not support `fft`" in before
    assert "2000 steps run as one CPU kernel" in after


def test_links_lead_to_pages_and_headings():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\(([\w/.]*)#?([\w-]*)\)", page.read_text("utf-8")):
            text = (page.parent / file if file else page).read_text("utf-8")
            headings = (
                re.sub(r"[^\w -]", "", each) for each in re.findall(r"^#+ (.*)", text, re.M)
            )
            assert anchor in {"", *(each.lower().replace(" ", "-") for each in headings)}, page
