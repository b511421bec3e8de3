import numpy as np
import pytest
import skorch
import torch

from .helpers.estimators import ROOT, make_linear_classifier, make_tiny_classifier, run_python


def test_loading_and_predicting_import_no_training_code():
    saved = ROOT / "tests" / "formats" / "v2_experts"
    code = (
        "import sys, numpy, sklt\n"
        f"sklt.load({f'{saved}.sklt'!r}).predict(numpy.load({f'{saved}.npz'!r})['X'])\n"
        "print([m for m in sys.modules if m.startswith(('sklt._training', 'skorch'))])"
    )
    assert run_python("-c", code).stdout.strip() == "[]"


def test_skorch_net_predictions_match_classifier(train, device):
    clf = make_tiny_classifier(
        target_prior="train", precision="float32", max_epochs=2, device=device
    ).fit(*train)
    net, X = clf.net_, train[0]
    assert isinstance(net, skorch.NeuralNet) and len(net.history) == 2
    np.testing.assert_allclose(net.predict_proba(X), clf.predict_proba(X), atol=1e-3)
    assert (clf.classes_[net.predict(X)] == clf.predict(X)).all()


def test_skorch_net_saves_params_and_raises_on_fit(train, tmp_path):
    net = make_linear_classifier().fit(*train).net_
    net.save_params(f_params=tmp_path / "weights.pt", f_history=tmp_path / "history.json")
    assert torch.load(tmp_path / "weights.pt").keys() == net.module_.state_dict().keys()
    with pytest.raises(skorch.exceptions.SkorchException, match="trimmed for prediction"):
        net.fit(*train)
