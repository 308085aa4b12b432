"""`make gpu-check` goes on past every kind of failure, and reports each."""

from benchmarks import gpu_check
from benchmarks.gpu_check import Stage

FILES = {
    "crash": "import os\ndef test(): os.abort()",
    "fail": "def test(): assert 1 == 2, 'one is not two'",
    "pass": "def test(): assert 1 == 1",
}


def test_every_stage_runs_and_is_reported(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    stages = [Stage("absent", [], 0, ("a_module_that_is_not_installed",))]
    for name, source in FILES.items():
        (tmp_path / f"test_{name}.py").write_text(source)
        stages.append(Stage(name, [str(tmp_path / f"test_{name}.py")], 1, ()))
    assert not gpu_check.check(stages, 60, tmp_path / "report.md", "heading")
    report = (tmp_path / "report.md").read_text()
    for row in ("absent | not run", "crash | failed", "fail | failed", "pass | passed"):
        assert f"| {row}" in report
    assert "one is not two" in report


def test_a_hang_is_stopped_at_its_limit(monkeypatch):
    monkeypatch.setattr(gpu_check, "GRACE", 0.2)
    outcome, output = gpu_check.run(["sh", "-c", "trap '' INT; echo started; sleep 600"], 0.7)
    assert (outcome, output) == ("ran out of time", "started\n")
