"""The examples run, and the docs say what the code does."""

import re
import runpy

import pytest

from tests.support.helpers import ROOT

EXPECTED = {
    "compile_a_model.py": r"changes the output by 1\d%",
    "layers_from_tensors.py": r"output \(3, 128\)",
    "plan_for_other_gpus.py": r"on sm80.*on sm90.*deepgemm.*DeepGEMM has no kernels for sm110",
    "your_own_backend.py": r"lowered_linear.*1:reference/16bit.*silu",
}
TESTED_ELSEWHERE = {"fine_tune.py", "diffusion_pipeline.py"}  # which need peft or diffusers


@pytest.mark.quick
@pytest.mark.parametrize(
    "name", sorted({path.name for path in ROOT.glob("examples/*.py")} - TESTED_ELSEWHERE)
)
def test_example(name, capsys):
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert re.search(EXPECTED[name], capsys.readouterr().out, re.DOTALL)


def test_the_support_table_is_current():
    script = runpy.run_path(str(ROOT / "scripts/support_table.py"))
    assert script["PAGE"].read_text() == script["page"](), "run python -m scripts.support_table"


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    pages = list(ROOT.glob("docs/*.md"))
    for page in [ROOT / "README.md", *pages]:
        for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
    readme = (ROOT / "README.md").read_text()
    assert not [page.name for page in pages if f"docs/{page.name}" not in readme]
