"""`+experiment=compare`, on models that exist already."""

import numpy as np
import pytest
import torch
from torch import nn

DATA = ["data=custom", "data.path=x.npz", "data.label=y"]


def test_a_checkpoint_against_a_renamed_pickle_and_a_rerun_of_the_saved_config(workplace):
    # Half of the last layer's weights and bias give half the output: 20·log10(2) dB.
    code = {}
    exec((workplace.folder / "my_net.py").read_text(), code)
    with pytest.warns(UserWarning):
        halved = code["build"]().eval()
    halved.load_state_dict(torch.load(workplace.folder / "best.pt"))
    for parameter in halved[5].parameters():
        parameter.data /= 2
    torch.save(nn.Sequential(halved), workplace.folder / "drift.pt")
    models = "models=[{factory:my_net.build,path:best.pt},{path:drift.pt,trust_pickle:true}]"
    options = ["++stages.drift_model.names=[[0,'']]", "~stages.timing", "~stages.placement"]

    done = workplace.run("+experiment=compare", models, *DATA, *options)
    workplace.run("--config-dir", "outputs/compare/v0001", "--config-name", "config")

    first, again = (workplace.table(f"compare/{v}", "scores", "scores") for v in ("v0001", "v0002"))
    assert first == again
    assert (first["best"]["accuracy"], first["best"]["samples"]) == (1, 120)
    assert first["drift_model"]["sqnr_db"] == pytest.approx(20 * np.log10(2))
    diverging = [f["layer"] for f in workplace.alarms("compare/v0001") if f["code"] == "divergence"]
    assert diverging == ["5"]
    assert "output SQNR 6.0 dB" in done.stdout
