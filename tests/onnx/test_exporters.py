"""Fresh exports from PyTorch and scikit-learn, and the operators of ai.onnx.ml."""

import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from skl2onnx import to_onnx
from sklearn import feature_extraction, linear_model, neural_network, pipeline, preprocessing, svm
from torch import nn

import pcmm_torch as pcmm
from tests.onnx.models import normal, parse

pytestmark = pytest.mark.filterwarnings("ignore")  # the exporters' own


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1, groups=2), nn.BatchNorm2d(4), nn.GELU())
        self.up = nn.ConvTranspose2d(4, 8, 2, stride=2)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 3)

    def forward(self, images, memory):
        x = self.up(self.down(images)).flatten(2).transpose(1, 2)
        x = self.norm(x + self.attention(x, memory, memory)[0])
        return self.head(x.mean(1)), x


@pytest.mark.parametrize("dynamo", [False, True])
def test_both_of_torch_s_exporters_work(check, bundle, tmp_path, dynamo):
    if dynamo and torch.__version__ < "2.7":
        pytest.skip("this torch cannot export a BatchNorm through a current onnxscript")
    net, path = Mixed().eval(), tmp_path / "net.onnx"
    inputs = torch.randn(2, 2, 4, 4), torch.randn(2, 3, 8)
    axes = {"images": {0: "batch"}, "memory": {0: "batch"}}
    options = {"dynamic_shapes": axes} if dynamo else {"dynamic_axes": axes}
    torch.onnx.export(net, inputs, path, dynamo=dynamo, input_names=[*axes], **options)
    inputs = torch.randn(3, 2, 4, 4), torch.randn(3, 3, 8)
    report = check(path, *inputs, expected=[y.detach().numpy() for y in net(*inputs)])
    weights = sum(p.numel() for p in net.parameters() if p.dim() > 1)
    assert sum(np.prod(layer.weight_shape) for layer in report.layers) == weights
    assert not report.exposed
    assert __file__.encode() not in (bundle / "client.onnx").read_bytes()


FEATURES = normal(40, 5)
CLASSES = FEATURES[:, :3].argmax(1)
WORDS = np.array(["cat", "dog", "émeu"])[CLASSES]


@pytest.mark.parametrize(
    ("estimator", "target", "layers"),
    [
        (linear_model.LogisticRegression(), WORDS, 1),
        (linear_model.LogisticRegression(), CLASSES > 0, 1),
        (svm.LinearSVC(), CLASSES * 10, 1),
        (svm.SVC(kernel="linear"), CLASSES > 0, 1),
        (svm.SVC(kernel="linear"), FEATURES[:, :4].argmax(1), 1),
        (svm.NuSVC(kernel="linear", probability=True, random_state=0), WORDS, 1),
        (svm.SVR(kernel="linear"), FEATURES[:, 0] + 1, 1),
        (linear_model.RidgeClassifier(), CLASSES % 2, 1),
        (linear_model.SGDClassifier(loss="log_loss", random_state=0), WORDS, 1),
        (linear_model.LinearRegression(), FEATURES[:, :2] + 1, 1),
        (pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.Ridge()), CLASSES, 1),
        (neural_network.MLPClassifier(6, solver="lbfgs", max_iter=20, random_state=0), WORDS, 2),
    ],
)
def test_scikit_learn_models_work(check, bundle, estimator, target, layers):
    fitted = estimator.fit(FEATURES, target)
    report = check(to_onnx(fitted, FEATURES[:1]), FEATURES[:8], weight_bits=14)
    assert len(report.layers) == layers
    operators = {node.op_type for node in onnx.load(bundle / "client.onnx").graph.node}
    assert not operators & {"LinearClassifier", "LinearRegressor", "MatMul", "ZipMap"}


def test_string_labels_are_a_list_and_a_zipmap_is_a_tensor(bundle):
    fitted = linear_model.LogisticRegression().fit(FEATURES, WORDS)
    pcmm.export(to_onnx(fitted, FEATURES[:1]), bundle)
    labels, chances = pcmm.load(bundle)(FEATURES[:4])
    assert labels == fitted.predict(FEATURES[:4]).tolist()
    np.testing.assert_allclose(chances, fitted.predict_proba(FEATURES[:4]), atol=0.01)


def test_strings_can_be_inputs(check):
    words = WORDS[:, None].astype(object)
    encoder = preprocessing.OneHotEncoder(sparse_output=False)
    fitted = pipeline.make_pipeline(encoder, linear_model.Ridge()).fit(words, FEATURES[:, 0])
    check(to_onnx(fitted, words[:1]), words[:4])


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT"])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("classifier", [False, True])
def test_linear_models_take_every_transform(check, transform, count, classifier):
    if (transform, count, classifier) == ("PROBIT", 1, True):
        pytest.skip("onnxruntime leaves half of this result unwritten")
    attributes = (
        f"coefficients = {(normal(2 * count) / 20).tolist()}, intercepts = {[0.5] * count}, "
        f'post_transform = "{transform}"'
    )
    labels = [7, 8, 9][: max(count, 2)]
    outputs, node = "float[] y", f"y = ai.onnx.ml.LinearRegressor<{attributes}, targets = {count}>"
    if classifier:
        outputs = "int64[] label, float[] y"
        node = f"label, y = ai.onnx.ml.LinearClassifier<{attributes}, classlabels_ints = {labels}>"
    for shape in ((4, 2), (2,)):
        check(parse(f"(float{list(shape)} x) => ({outputs}) {{ {node}(x) }}"), normal(*shape))


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize("signs", [np.abs, np.positive])
@pytest.mark.parametrize("vectors", [0, 2])
@pytest.mark.parametrize("classes", [1, 2, 3])
def test_support_vector_machines_keep_no_vector(simulated, transform, signs, vectors, classes):
    count, stored = vectors * classes, normal(vectors * classes, 3)
    pairs = max(classes * (classes - 1) // 2, 1) if vectors else 1
    coefficients = signs(normal(max(classes - 1, 1) * count or 3 * classes) - 0.3) / 4
    options = {"coefficients": coefficients, "rho": normal(pairs) / 9, "post_transform": transform}
    options |= {"kernel_params": [0.0] * 3} | ({"support_vectors": stored.ravel()} if count else {})
    if classes == 1:
        operator, outputs = "SVMRegressor", "float[] y"
        options |= {"n_supports": count, "one_class": int(transform == "SOFTMAX")}
    else:
        operator, outputs = "SVMClassifier", "int64[] label, float[] y"
        options |= {"classlabels_ints": [7, 8, 9][:classes]}
        options |= {"vectors_per_class": [vectors] * classes} if count else {}
    model = parse(f"(float[N, 3] x) => ({outputs}) {{ }}")
    names = [value.name for value in model.graph.output]
    model.graph.node.append(
        onnx.helper.make_node(operator, "x", names, domain="ai.onnx.ml", **options)
    )
    half = simulated(model, normal(12, 3)).graph.client_half
    assert not any(value.tobytes() in half for value in (*stored.ravel(), *coefficients))


def test_text_is_tokenized_at_the_client(check):
    texts = np.array(["the cat sat", "a dog ran off", "cats sat and sat", "dog"], object)
    steps = feature_extraction.text.TfidfVectorizer(), linear_model.LogisticRegression()
    fitted = pipeline.make_pipeline(*steps).fit(texts, [0, 1, 0, 1])
    model = to_onnx(fitted, texts[:1], options={id(steps[0]): {"locale": "C"}})
    assert "Tokenizer" in {node.op_type for node in model.graph.node}
    assert len(check(model, texts).layers) == 1


def test_the_example_agrees_with_scikit_learn(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "onnx_classifier.py"))
    assert "same as scikit-learn: 100 of 100" in capsys.readouterr().out
