"""The PAC-Bayes demo, shortened."""

from fastbdl.demos import pacbayes
from fastbdl.pacbayes import Certificate


def test_the_demo_certifies_a_useful_network(tmp_path):
    plain, *certified = pacbayes.run(tmp_path, epochs=40)
    assert float(plain["test error"]) < 0.09
    for row in certified:
        assert float(row["test error"]) < float(row["certificate"]) < 0.5
    saved = Certificate.load(tmp_path / "pacbayes_certificate.json")
    assert saved.rounded(3) == float(certified[0]["certificate"])
    assert len(list(tmp_path.glob("*.png"))) == 2
