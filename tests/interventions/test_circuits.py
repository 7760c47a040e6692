"""Edits inside blocks, path patching, circuits and gradient estimates, against plain hooks and autograd."""

import json
from collections import Counter

import inside
import numpy as np
import pytest
import reference as ref
import tiny
import torch
import transformers as hf
import xarray as xr
from commands import invoke

import streambank as sb
from streambank.interventions.screening import most_missed
from streambank.workers.engine.runner import Runner

TEMPLATE, DONORS = "{a} river {b} stone {c} cloud{END=:}", [1, 2, 0]
ROWS = [dict(zip("abc", each.split())) for each in ("red blue tiger", "red horse lemon", "red paper music")]
CHOICES = [" low", " high"]
SAME_BLOCKS = ["qwen2", "mistral", "mistral3", "gemma3-multimodal"]  # as Llama's or Gemma 3's, outside attention


class Case:
    """Three prompts of one length, which begin alike."""

    def __init__(self, name):
        self.name, self.trials = name, sb.tokenize(name, ROWS, template=TEMPLATE)
        self.ids = [ref.ids_of(self.trials, row) for row in range(3)]
        self.length, self.swap = len(self.ids[0]), sb.Replace(self.trials, donors=DONORS)
        with torch.no_grad():
            self.clean, self.donor = (inside.run(name, self.ids[row])[1] for row in (0, 1))

    def sweep(self, edit, **options):
        return sb.sweep(self.trials, edit, **{"readout": CHOICES, "dtype": "float32"} | options)

    def put(self, site, layer, columns=slice(None), tokens=slice(None), source=None):
        def edit(values):
            values[tokens, columns] = (source or self.donor)[site, layer][tokens, columns]

        return edit

    @torch.no_grad()
    def check(self, result, cell, edits=None, cuts=None, variable="logits"):
        expected = inside.run(self.name, self.ids[0], edits, cuts)[0][result.choice_token.values[0]]
        np.testing.assert_allclose(result[variable].isel(trial=0).sel(cell).squeeze(), expected, atol=5e-4)

    def gradients(self, token, edits=None):
        logits, seen = inside.run(self.name, self.ids[0], edits)
        logits[token].backward()
        ref.load(self.name).zero_grad()
        return {key: values.grad for key, values in seen.items()}


def head(number):
    return slice(8 * number, 8 * number + 8)


@pytest.fixture(scope="module")
def packed(model):
    return Case(model)


@pytest.fixture(params=["packed", "plain"])
def case(request, packed, monkeypatch):
    if request.param == "plain":
        monkeypatch.setattr(Runner, "_switch_length", lambda _: 0)
    return packed


@pytest.mark.parametrize("kind", [kind for kind in tiny.CONFIGS if kind != "mamba"])
def test_each_site_is_swapped_and_estimated(models, kind):
    case, sites = Case(models(kind)), [site for site in inside.sites_of(kind) if site != "pattern"]
    gradients = None
    for site in ["keys"] if kind in SAME_BLOCKS else sites:
        by_head = site not in ("attn", "mlp", "neurons")
        unit = {"heads": [1]} if by_head else {"neurons": [5]} if site == "neurons" else {}
        columns = head(1) if by_head else slice(5, 6) if unit else slice(None)
        options = {"site": site, "layers": [0, 2], "positions": ["tokens"], **unit}
        exact = case.sweep(case.swap, **options)
        estimate = case.sweep(case.swap, **options, method="gradient")
        gradients = gradients or case.gradients(exact.choice_token.values[0, 1])
        for layer in (0, 2):
            case.check(exact, {"layer": layer}, {(site, layer): case.put(site, layer, columns)})
            change = (case.donor[site, layer] - case.clean[site, layer]) * gradients[site, layer]
            found = (estimate.logits - estimate.clean_logits).sel(trial=0, layer=layer, choice=" high")
            assert found.item() == pytest.approx(change[:, columns].sum().item(), abs=2e-4), (site, layer)
    if kind != "bloom":
        swapped = case.sweep(case.swap, site="pattern", heads=[1], layers=[2], positions=["tokens"])
        case.check(swapped, {}, {("pattern", 2): case.put("pattern", 2, slice(case.length, 2 * case.length))})
        cut = case.sweep(sb.Knockout("END", "tokens[-3:-1]"), heads=[1, 2], layers=[1])
        case.check(cut, {"head": 2}, cuts={1: [(2, -1, -2), (2, -1, -3)]})


def test_cells_are_heads_at_tokens_or_groups_across_layers(case):
    each = case.sweep(case.swap, site="heads", positions="each")
    assert each.logits.dims == ("trial", "layer", "position", "head", "choice") and each.attrs["site"] == "heads"
    for layer, token, number in [(0, 0, 0), (0, 4, 3), (1, case.length - 2, 0), (3, case.length - 1, 2)]:
        edits = {("heads", layer): case.put("heads", layer, head(number), token)}
        case.check(each, {"layer": layer, "position": token, "head": number}, edits)
    assert (each.logits.sel(position=1) == each.clean_logits).all()  # before the first difference
    groups = case.sweep(case.swap, heads={"far": [(1, 0), "3.3"], "one": [(2, 2)]})
    edits = {("heads", layer): case.put("heads", layer, head(number), -1) for layer, number in [(1, 0), (3, 3)]}
    case.check(groups, {"head": "far"}, edits)
    assert "layer" not in groups.dims and groups.logit_diff_change.dims == ("position", "head")


def test_every_edit_sees_only_its_head(case):
    vector = xr.DataArray(np.random.default_rng(0).normal(size=(4, 8)), dims=("head", "head_dim"))
    own, columns = torch.tensor(vector.values[2], dtype=torch.float32), head(2)
    unit, donor = own / own.norm(), case.donor["heads", 1][-1, columns]
    expected = {
        sb.Steer(vector, 2): lambda x: x + 2 * own,
        sb.Project(vector): lambda x: x - (x @ unit) * unit,
        sb.Replace(vector): lambda _: own,
        sb.Replace(case.trials, DONORS, along=vector): lambda x: x + ((donor - x) @ unit) * unit,
        sb.Apply(lambda x: x.flip(1)): lambda x: x.flip(0),
    }
    for edit, function in expected.items():

        def apply(values, function=function):
            values[-1, columns] = function(values[-1, columns])

        case.check(case.sweep(edit, heads=[0, 2], layers=[1]), {"head": 2}, {("heads", 1): apply})
        held = case.sweep(sb.Steer(0), layers=[3], edits=[edit.at(1, "END", heads=[2])])
        case.check(held, {}, {("heads", 1): apply}, variable="clean_logits")


def test_fixed_edits_hold_in_generation_and_under_a_measure(case):
    held = [sb.Replace(0).at(heads=[(0, 1), (3, 2)], during_generation=True), sb.Knockout("END", "b", heads=[3]).at(2)]
    zero = {("heads", layer): lambda values, n=n: values[:, head(n)].zero_() for layer, n in [(0, 1), (3, 2)]}
    cuts = {2: [(3, case.length - 1, key) for key in ref.span_of(case.trials, 0, "b")]}
    found = sb.generate(case.name, case.trials, edits=held, max_new_tokens=3).generated.values[0].tolist()
    logits, seen = inside.run(case.name, case.ids[0] + found[:2], zero, cuts, slice(-3, None))
    assert logits.argmax(1).tolist() == found
    measure = {"early": sb.Activation(1, "END", np.eye(48)[7], of="neurons")}
    result = case.sweep(sb.Steer(1.0), site="mlp", layers=[1, 3], edits=held, measure=measure)
    np.testing.assert_allclose(result.early[0], seen["neurons", 1][case.length - 1, 7].item(), atol=1e-5)


def test_frozen_attention_holds_when_tokens_follow_the_prompt(model):
    case, frozen = Case(model), sb.Freeze().at(site="pattern")
    result = case.sweep(sb.Steer(1.0), layers=[0], positions=["b"], edits=[frozen])
    edits = {("pattern", layer): case.put("pattern", layer, source=case.clean) for layer in range(4)}
    case.check(result, {}, edits | {("resid", 0): ref.add(ref.span_of(case.trials, 0, "b"), 1.0)})
    plain, held = (sb.generate(model, case.trials, edits=each, max_new_tokens=3) for each in ([], [frozen]))
    np.testing.assert_allclose(held.token_logprob, plain.token_logprob, atol=1e-4)


@pytest.mark.parametrize("through_mlps", [True, False])
def test_path_patching(case, through_mlps):
    parts = ["heads"] if through_mlps else ["heads", "mlp"]
    path = {(part, layer): case.put(part, layer, source=case.clean) for part in parts for layer in range(4)}
    path["heads", 1] = case.put("heads", 1, head(3))
    edit = sb.PathPatch(case.trials, DONORS, through_mlps=through_mlps)
    case.check(case.sweep(edit, positions=["tokens"]), {"layer": 1, "head": 3}, path)
    to = {"queries": [(2, 1)], "keys": [(3, 2), (3, 3)], "values": [(1, 0), (1, 1)]}
    result = case.sweep(sb.PathPatch(case.trials, DONORS, to, through_mlps), positions=["tokens"])
    with torch.no_grad():
        reached = inside.run(case.name, case.ids[0], path)[1]
    edits = {key: case.put(*key, head(1), source=reached) for key in [("queries", 2), ("keys", 3)]}
    case.check(result, {"layer": 1, "head": 3}, edits)
    assert (result.logit_diff_change.sel(layer=3) == 0).all()


def test_a_circuit_keeps_its_heads_at_their_positions(case):
    result = case.sweep(sb.Circuit({"END": [(1, 0), (3, 2)], "tokens": ["1.1"]}, case.trials, DONORS))

    def outside(layer):
        def edit(values):
            replaced = torch.ones(values.shape, dtype=bool)
            for own, token, number in [(1, -1, 0), (3, -1, 2), (1, slice(None), 1)]:
                replaced[token, head(number)] = layer != own
            values[replaced] = case.donor["heads", layer][replaced]

        return edit

    case.check(result, {}, {("heads", layer): outside(layer) for layer in range(4)})
    case.check(result, {}, {("heads", i): case.put("heads", i) for i in range(4)}, variable="corrupt_logits")
    every = [(layer, number) for layer in range(4) for number in range(4)]
    assert case.sweep(sb.Circuit(every, 0)).logit_diff_recovery.item() == pytest.approx(100)


SMALL = np.random.default_rng(0).normal(size=32) * 1e-3


@pytest.mark.parametrize(
    "options",
    [
        {"readout": [" low river", " low", " high"], "positions": "each"},
        {"measure": {"loss": sb.Loss("tokens[-4:]"), "late": sb.Activation(2, "END", SMALL)}, "positions": ["b", "c"]},
        {"edits": [sb.Project(SMALL).at([1, 2]), sb.Knockout("END", "a", heads=[0]).at(2)], "site": "attn"},
        {"heads": {"x": [(0, 0), (2, 1)], "y": [(1, 1)]}, "steps": 2},
        {"edits": [sb.Apply(lambda x: x.flip(0)).at(1, "tokens[3:]")], "positions": ["c"]},
        {"edits": [sb.Freeze().at(2, "tokens", site="mlp", during_generation=True)], "readout": [" low river", " low"]},
    ],
)
def test_estimates_of_a_small_edit_are_its_exact_effects(case, options):
    edit = sb.Steer(SMALL, [-1, 2], during_generation=True)
    exact, estimate = case.sweep(edit, **options | {"steps": 0}), case.sweep(edit, **options, method="gradient")
    assert not estimate.logit_diff.exact.any() and estimate.top_token_change_rate.isnull().all()
    for name in ["logits", *options.get("measure", ())]:
        wanted, found = (each[name] - each[f"clean_{name}"] for each in (exact, estimate))
        assert abs(found - wanted).max() < 0.05 * abs(wanted).max(), name
    for name in ["logits", "top_token", "choice_prob", *options.get("measure", ())]:
        np.testing.assert_allclose(estimate[f"clean_{name}"], exact[f"clean_{name}"], atol=1e-4, err_msg=name)


def test_estimates_on_a_shared_opening_and_with_a_trial_that_lacks_the_position(model):
    rows = [{"question": "red river " * 20 + each["question"], "answer": each["answer"]} for each in tiny.make_rows(6)]
    trials = sb.tokenize(model, rows, template=tiny.TEMPLATE)
    for positions in (["tokens[5]"], ["answer[1]"]):
        options = {"layers": [1], "positions": positions, "readout": CHOICES, "dtype": "float32"}
        exact, estimate = (sb.sweep(trials, sb.Steer(SMALL), method=how, **options) for how in ("exact", "gradient"))
        np.testing.assert_allclose(estimate.clean_logits, exact.clean_logits, atol=1e-4)
        np.testing.assert_allclose(estimate.logits, exact.logits, atol=3e-5)
    assert 0 < exact.n.item() < 6


def test_estimates_compute_each_token_once_and_differentiate_only_those_from_the_edit_on(model, monkeypatch):
    case, mlp = Case(model), hf.models.llama.modeling_llama.LlamaMLP
    forward, tokens = mlp.forward, Counter()

    def counted(self, hidden):
        tokens[hidden.requires_grad] += hidden.shape[1]
        return forward(self, hidden)

    case.sweep(sb.Steer(0), layers=[3])  # loads and checks the model
    monkeypatch.setattr(mlp, "forward", counted)
    case.sweep(sb.Replace(0), site="heads", layers=[2, 3], positions=["tokens[-2]"], method="gradient")
    assert tokens[True] == 3 * 2 * 2 and tokens.total() <= 3 * 4 * case.length


def test_a_knockouts_estimate_is_its_change_of_each_head_times_the_gradient(case):
    result = case.sweep(sb.Knockout("END", "tokens[:3]"), site="heads", layers=[1], method="gradient")
    with torch.no_grad():
        cut = inside.run(case.name, case.ids[0], cuts={1: [(slice(None), -1, slice(3))]})[1]
    change = (cut["heads", 1] - case.clean["heads", 1]) * case.gradients(result.choice_token.values[0, 0])["heads", 1]
    found = (result.logits - result.clean_logits).isel(trial=0, layer=0, choice=0)
    np.testing.assert_allclose(found, change.sum(0).view(4, 8).sum(1), atol=1e-4)


@pytest.mark.parametrize("edit", ["swap", "knockout", "restore", "project"])
def test_with_one_cell_to_a_layer_integration_reaches_the_exact_effect(case, edit):
    edit, options = {
        "swap": (case.swap, {"site": "mlp", "positions": ["tokens"]}),
        "knockout": (sb.Knockout("END", "c"), {}),
        "restore": (sb.Restore("b", noise=0.1), {"positions": ["b"]}),
        "project": (sb.Project(SMALL), {"heads": [1]}),
    }[edit]
    exact = case.sweep(edit, layers=[1], **options)
    errors = [
        float(abs(case.sweep(edit, layers=[1], **options, method="gradient", steps=steps).logits - exact.logits).max())
        for steps in (0, 8)
    ]
    assert errors[1] < errors[0] / 10


def test_a_screen_has_the_largest_cells_exact_and_says_which(model, tmp_path):
    case, options = Case(model), {"site": "neurons", "positions": ["a", "c", "END"], "layers": [1, 2]}
    exact = case.sweep(case.swap, **options)
    found = case.sweep(case.swap, **options, method="screen", top=5, out=tmp_path).load()
    sizes, is_exact = abs(exact.logit_diff_change.values), found.exact.values
    assert is_exact.ravel()[np.argsort(-sizes.ravel())[:5]].all() and is_exact[:, 1:].mean() < 0.5
    for name in ("logits", "top_token", "choice_prob"):
        np.testing.assert_allclose(found[name].where(found.exact), exact[name].where(found.exact), atol=1e-4)
    assert found.screen_cutoff == pytest.approx(np.sort(sizes.ravel())[-5], abs=1e-4) and found.screen_agreement > 0.8
    assert found.screen_missed_at_most > 0 and found.attrs["method"] == "screen"
    xr.testing.assert_identical(case.sweep(case.swap, **options, method="screen", top=5, out=tmp_path).load(), found)


def test_a_screen_widens_when_its_estimates_mislead(model, monkeypatch):
    from streambank.workers.jobs import estimates

    case, gradients = Case(model), estimates.gradients_of
    exact = abs(case.sweep(case.swap, site="neurons", layers=[2, 3]).logit_diff_change.values.ravel())
    monkeypatch.setattr(estimates, "gradients_of", lambda *a: {k: v.flip(2) for k, v in gradients(*a).items()})
    found = case.sweep(case.swap, site="neurons", layers=[2, 3], method="screen", top=5)
    assert found.exact.values.ravel()[np.argsort(-exact)[:5]].all() and found.screen_agreement < 0.6


def test_a_screens_effects_are_from_the_clean_pass_that_each_cell_was_built_on(model, monkeypatch):
    """In half precision each pass rounds in its own way. Here the estimates' job is off by much more."""
    from streambank.workers.jobs.estimates import Estimates

    case, run = Case(model), Estimates.run
    options = {"site": "heads", "positions": ["a", "END"], "layers": [2, 3]}
    exact = case.sweep(case.swap, **options)

    def rounded(self):
        found = run(self)
        return found | {name: found[name] + [0.5, 0] for name in ("logits", "clean_logits")}

    monkeypatch.setattr(Estimates, "run", rounded)
    found = case.sweep(case.swap, **options, method="screen")
    np.testing.assert_allclose(found.logit_diff_change, exact.logit_diff_change, atol=1e-4)
    assert found.noise_floor.max() < 1e-3


def test_the_bound_on_misses_is_hypergeometric():
    from scipy.stats import hypergeom

    for cells, sampled in [(2000, 30), (31, 30), (500, 100)]:
        most = most_missed(cells, sampled)
        assert hypergeom.pmf(0, cells, most, sampled) >= 0.05 > hypergeom.pmf(0, cells, most + 1, sampled)


@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        (sb.Replace(0), {"site": "head"}, "no site 'head'"),
        (sb.Replace(0), {"site": "pattern"}, "by a donor"),
        (sb.Steer(1), {"site": "pattern"}, "Use Knockout"),
        (sb.Replace(0), {"heads": [4]}, "heads 0 to 3"),
        (sb.Replace(0), {"heads": (1, 2)}, "two heads, or a layer"),
        (sb.Replace(0), {"heads": [1.1]}, "not a head"),
        (sb.Replace(0), {"heads": [(1, 2)], "layers": [1]}, "own layers"),
        (sb.Replace(0), {"heads": [1], "site": "mlp"}, "has no heads"),
        (sb.Replace(0), {"site": "mlp", "layers": ["embed"]}, "before the blocks"),
        (sb.Replace(xr.DataArray(SMALL, dims="hidden", name="resid")), {"site": "mlp"}, "values of 'resid'"),
        (sb.PathPatch(0, to={"keys": [(2, 1)]}), {}, "Name them all"),
        (sb.PathPatch(0), {"generate": 2}, "next token"),
        (sb.PathPatch(0), {"method": "screen"}, "PathPatch can't be estimated"),
        (sb.Replace(0), {"method": "gradient", "measure": {"kl": sb.KL()}}, "KL can't be estimated"),
        (sb.Noise(1), {"edits": [sb.Noise(2).at(0)]}, "its own seed"),
    ],
)
def test_refusals(ds, edit, options, message):
    with pytest.raises(sb.StreambankError, match=message):
        sb.sweep(ds.isel(trial=[0]), edit, readout=CHOICES, **options)


def test_a_study_file_reaches_heads_paths_and_estimates(model, tmp_path):
    read = {"readout": CHOICES, "positions": ["CC"], "trials": "few"}
    sweeps = {
        "ablation": {"replace": {"means": "rest"}, "site": "heads", "method": "screen", "top": 2},
        "steering": {"steer": {"high": "few", "low": "rest"}, "heads": {"pair": ["1.0", "2.3"]}, "method": "gradient"},
        "path": {"pathpatch": {"donors": {"pool": "rest"}, "to": {"queries": ["3.1"]}}, "layers": [1]},
        "circuit": {"circuit": {"keep": ["1.1"], "means": "rest"}},
    }
    (tmp_path / "rows.json").write_text(json.dumps(tiny.make_rows(10)))
    study = {"model": str(model), "data": "rows.json", "out": "out", "template": tiny.TEMPLATE}
    study["extract"] = {"positions": ["CC"], "sites": ["heads"]}
    study["selections"] = {"few": {"where": {"label": 1}}, "rest": {"exclude": ["few"]}}
    study["sweeps"] = {name: read | each for name, each in sweeps.items()}
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    assert invoke("run", tmp_path / "study.yaml") == 0
    ds, found = sb.open(tmp_path / "out/activations.zarr"), sb.open(tmp_path / "out/sweep-ablation.zarr")
    means = sb.mean_activations(ds.sel(trial=ds.label == 0), site="heads")
    expected = sb.sweep(ds.sel(trial=ds.label == 1), sb.Replace(means), site="heads", readout=CHOICES)
    np.testing.assert_allclose(found.logits, expected.logits, atol=1e-4)
    assert not sb.open(tmp_path / "out/sweep-steering.zarr").logit_diff_change.exact.any()
