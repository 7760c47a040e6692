import numpy as np
import pytest
import reference as ref
import tiny
import xarray as xr
from stores import stop_after

import streambank as sb
from streambank.interventions import plans, sweep_jobs
from streambank.workers.engine import attention, budget

READ = {"readout": tiny.CHOICES}


@pytest.fixture
def few(ds):
    return ds.isel(trial=slice(12))


@pytest.fixture
def vectors(ds):
    return sb.steering_vectors(ds.isel(trial=slice(100, 130)), ds.isel(trial=slice(130, 150)), scale=0.3)


def test_vectors_and_means(ds):
    high, low = ds.sel(trial=ds.label == 1), ds.sel(trial=[0, 2, 4])
    raw, scaled = sb.steering_vectors(high, low), sb.steering_vectors(high, low, scale=0.03)
    assert raw.dims == ("layer", "position", "hidden")
    np.testing.assert_allclose(sb.mean_activations(high), high.resid.values.mean(0), atol=1e-4)
    np.testing.assert_allclose(raw, high.resid.values.mean(0) - low.resid.values.mean(0), atol=1e-4)
    norms = np.linalg.norm(np.concatenate([high.resid, low.resid]), axis=-1).mean(0)
    expected = raw[:, 1:] * (0.03 * norms / np.linalg.norm(raw, axis=-1).clip(1e-9))[:, 1:, None]
    np.testing.assert_allclose(scaled[:, 1:], expected, atol=1e-5)
    assert not scaled.sel(position="tokens[0]").any()


@pytest.mark.parametrize("seed", range(4))
def test_random_grids_equal_plain_hooks(models, seed, monkeypatch):
    """Long prompts with a shared prefix, every token in turn, and passes of any size."""
    draw, model = np.random.default_rng(seed), models(["llama", "gemma3", "gpt2", "gemma2"][seed])
    monkeypatch.setattr(budget, "CPU_TOKENS", int(draw.choice([40, 300, 2000])))
    monkeypatch.setattr(attention, "FOLD_QUERIES", 30)
    sb.release()
    template, rows = "Say how sure you are. " * 10 + tiny.TEMPLATE, tiny.make_rows(5, seed)
    trials, vector = sb.tokenize(model, rows, template=template), draw.normal(size=32)
    result = sb.sweep(
        rows,
        sb.Steer(vector, [1, -2]),
        model=model,
        template=template,
        layers=["embed", 0, 2],
        positions="each",
        **READ,
    )
    assert result.n.values.tolist() == [int((trials.n_tokens > at).sum()) for at in result.position]
    for _ in range(40):
        row, layer, strength = int(draw.integers(5)), [0, 2, "embed"][draw.integers(3)], draw.choice([1, -2])
        ids = ref.ids_of(trials, row)
        at = int(draw.integers(len(ids)))
        expected = ref.run(model, ids, {layer: ref.add(at, strength * vector)})[0][result.choice_token.values[row]]
        np.testing.assert_allclose(
            result.logits.sel(trial=row, layer=layer, position=at, strength=strength), expected, atol=1e-3
        )
        assert result.logits.sel(trial=row).isel(position=slice(len(ids), None)).isnull().all()
    sb.release()


def test_a_fast_path_that_gives_wrong_numbers_is_not_used(few, vectors, monkeypatch, caplog):
    def job():
        sb.release()
        return sb.sweep(few.isel(trial=[0]), sb.Steer(vectors), layers=[1], **READ).logits

    expected, folded = job(), attention._folded
    monkeypatch.setattr(attention, "_folded", lambda *args: 1.01 * folded(*args))
    np.testing.assert_allclose(job(), expected, atol=1e-4)
    assert "plain full passes" in caplog.text
    sb.release()


def test_metrics_follow_the_papers_equations(ds, few):
    result = sb.sweep(
        few,
        sb.Restore("question", ds.isel(trial=slice(50, 99))),
        positions=["PANL", "CC"],
        values=[0.1, 0.5, 0.9],
        **READ,
    )
    clean, corrupt, edited = (
        result.clean_logits.values,
        result.corrupt_logits.values,
        result.logits.sel(layer=1, position="CC").values,
    )
    cell, values = result.sel(layer=1, position="CC"), np.array([0.1, 0.5, 0.9])
    measures = {
        "logit_diff": lambda z: np.array([row[k] - np.delete(row, k).mean() for row, k in zip(z, clean.argmax(1))]),
        "top_confidence": lambda z: values[z.argmax(1)],
        "expected_confidence": lambda z: np.exp(z) @ values / np.exp(z).sum(1),
        "change_rate": lambda z: (z.argmax(1) != clean.argmax(1)) * 1.0,
    }
    for name, measure in measures.items():
        assert float(cell[name]) == pytest.approx(measure(edited).mean(), abs=1e-5)
        assert float(cell[f"{name}_se"]) == pytest.approx(measure(edited).std(ddof=1) / 12**0.5, abs=1e-5)
        recovery = (
            100 * (measure(edited) - measure(corrupt)).mean() / ((measure(clean) - measure(corrupt)).mean() or np.nan)
        )
        assert float(cell[f"{name}_recovery"]) == pytest.approx(recovery, rel=1e-3, abs=1e-6, nan_ok=True)
        assert float(cell[f"{name}_floor"]) < 1e-4
    assert float(result.logit_diff_recovery.sel(layer=3, position="CC")) == pytest.approx(100, abs=0.01)
    twice = sb.metrics(result.isel(trial=[*range(12)] * 2))
    assert int(twice.n) == 12
    np.testing.assert_allclose(twice.logit_diff_se, result.logit_diff_se)
    np.testing.assert_allclose(sb.trial_metrics(result).logit_diff_change.mean("trial"), result.logit_diff_change)


def test_recovery_is_nan_when_nothing_was_lost(few):
    result = sb.sweep(few, sb.Restore("FCC", few), layers=[0], positions=["CC"], **READ)
    assert result.logit_diff_recovery.isnull().all() and result.change_rate_recovery.isnull().all()
    assert result.overlap.all() and result.attrs["overlap"] == 12


def test_positions_are_compared_on_trials_that_have_them_all(few):
    result = sb.sweep(few, sb.Replace(0), layers=[0], positions=["answer[1]", "CC"], **READ)
    has = ((few.span_stop - few.span_start).sel(span="answer") > 1).values
    assert 0 < int(result.n) == has.sum() < 12
    assert result.logits.sel(position="answer[1]").notnull().all(["layer", "choice"]).values.tolist() == has.tolist()
    np.testing.assert_allclose(
        result.logit_diff,
        sb.sweep(few.sel(trial=has), sb.Replace(0), layers=[0], positions=["answer[1]", "CC"], **READ).logit_diff,
        atol=1e-4,
    )


def test_per_trial_choices(model):
    rows = [{"text": "Say red", "right": "red", "value": 1}, {"text": "Say blue", "right": "blue", "value": 2}]
    result = sb.sweep(
        rows, sb.Replace(0), model=model, positions=["tokens[1]"], readout={"right": " {right}", "other": " low"}
    )
    assert result.choice_text.values.tolist() == [[" red", " low"], [" blue", " low"]]
    assert result.input_value.values.tolist() == [1, 2]


def test_bfloat16_logits_are_read_in_float32_and_have_a_floor(few, vectors):
    result = sb.sweep(few, sb.Steer(vectors), dtype="bfloat16", **READ)
    assert (result.clean_logits.values.view(np.uint32) & 0xFFFF).all()
    np.testing.assert_array_equal(
        result.noise_floor, abs(result.null_logits - result.clean_logits).max(["trial", "choice"])
    )
    np.testing.assert_allclose(result.logits, sb.sweep(few, sb.Steer(vectors), **READ).logits, atol=0.2)


def test_donors_come_from_the_dataset_that_was_passed(ds, few):
    donors = xr.DataArray(np.arange(111, 99, -1), {"trial": np.arange(11, -1, -1)})
    source = ds.isel(trial=slice(None, None, -1))
    result = sb.sweep(few, sb.Replace(source, donors), layers=[3], positions=["CC"], **READ)
    theirs = sb.sweep(ds.sel(trial=donors.values), sb.Replace(0), layers=[0], positions=["CC"], **READ).clean_logits
    np.testing.assert_allclose(result.logits[:, 0, 0], theirs, atol=1e-4)
    zeroed = sb.sweep(few, sb.Replace(source * 0, donors), positions=["PANL"], **READ)
    np.testing.assert_allclose(
        zeroed.logits, sb.sweep(few, sb.Replace(0), positions=["PANL"], **READ).logits, atol=1e-4
    )
    with pytest.raises(sb.StreambankError, match="differ from its store"):
        sb.sweep(few, sb.Replace(source * 0, donors), positions=["FCC"], **READ)


def test_donor_matching(ds):
    donors = sb.match_donors(ds.isel(trial=slice(50)), ds, bins=4, seed=1)
    lengths = (ds.span_stop - ds.span_start).sel(span="question").values
    assert donors.equals(sb.match_donors(ds.isel(trial=slice(50)), ds, bins=4, seed=1))
    assert not donors.equals(sb.match_donors(ds.isel(trial=slice(50)), ds, bins=4, seed=2))
    assert (donors.values != np.arange(50)).all() and donors.attrs["match_rate"] == 1
    assert donors.attrs["question_length_gap"] == pytest.approx(np.abs(lengths[:50] - lengths[donors]).mean())
    assert donors.attrs["question_length_gap"] < 0.5 * np.abs(lengths[:50] - lengths[50:100]).mean()
    short = ds.isel(trial=lengths < np.quantile(lengths, 0.25))
    assert sb.match_donors(ds, short).attrs["match_rate"] < 0.5


def test_a_killed_sweep_resumes(few, vectors, tmp_path, monkeypatch):
    def job(vectors=vectors, **options):
        return sb.sweep(
            few.isel(trial=[0, 1, 2]),
            sb.Steer(vectors.sel(position="CC"), [1, 2]),
            positions="each",
            generate=2,
            **READ,
            **options,
        )

    expected = job()
    monkeypatch.setattr(sweep_jobs, "JOB_TOKENS", (100, 100))
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="killed"):
        done = stop_after(patch, 2)
        job(out=tmp_path)
    with pytest.raises(sb.StreambankError, match="vectors"):
        job(vectors * 2, out=tmp_path)
    rest = stop_after(monkeypatch, 999)
    found = job(out=tmp_path)
    assert len(rest) > 3 and not set(done) & set(rest)
    for name in ("logits", "null_logits", "clean_logits", "generated", "logit_diff_change", "n"):
        xr.testing.assert_allclose(found[name], expected[name], atol=1e-4)
    assert (found.completion == expected.completion).all()
    xr.testing.assert_equal(xr.open_zarr(tmp_path).logits, found.logits)
    (tmp_path / "logits/c/1/0/0/0/0").unlink()
    rest.clear()
    xr.testing.assert_allclose(job(out=tmp_path).logits, expected.logits, atol=1e-4)
    assert len(rest) == 1


def test_refusals(few, ds, vectors, extract, models, tmp_path):
    other = extract(tmp_path, tiny.make_rows(12), model=models("qwen2"))
    cases = [
        ("another model", sb.Steer(-2 * sb.mean_activations(other).sel(layer=1)), {}),
        ("another model", sb.Replace(other.resid.mean("trial")), {}),
        ("another model", sb.Replace(other, range(12)), {}),
        ("other weights", sb.Replace(0), {"model": models("qwen2")}),
        ("hidden=32", sb.Steer(np.ones(31)), {}),
        ("unnamed axes", sb.Steer(np.ones((4, 32))), {}),
        ("NaN", sb.Steer(vectors * np.nan), {}),
        ("no layer 9", sb.Steer(vectors), {"layers": [9]}),
        ("no single layer 'embed'", sb.Steer(vectors), {"layers": ["embed"]}),
        ("no single position 'FCC'", sb.Steer(vectors), {"positions": ["FCC"]}),
        ("Unknown position", sb.Steer(vectors), {"positions": ["nowhere"]}),
        ("its own donor", sb.Replace(ds, range(12)), {}),
        ("one donor for each", sb.Replace(ds, [1]), {}),
        ("no trial -1", sb.Replace(ds, [-1] * 12), {}),
        ("in its donor", sb.Replace(ds, range(1, 13)), {"positions": ["question"]}),
        ("collide", sb.Replace(0), {"readout": [" red", " red"]}),
        ("nothing to read", sb.Replace(0), {"readout": None}),
        ("Leave `positions` out", sb.Knockout("CC", "answer"), {"positions": ["CC"]}),
        ("Swap them", sb.Knockout("answer", "CC"), {}),
        ("nothing to attend", sb.Knockout("CC", "tokens"), {}),
    ]
    for message, edit, options in cases:
        with pytest.raises(sb.StreambankError, match=message):
            sb.sweep(few, edit, **READ | options)


def test_generate_stops_and_averages_the_answers_log_probabilities(model):
    rows = tiny.make_rows(6)
    whole = sb.generate(model, rows, template=tiny.TEMPLATE, max_new_tokens=8, **READ)
    row = next(i for i, text in enumerate(whole.completion.values) if any(c.isalpha() for c in text[2:]))
    stop = next(c for c in whole.completion.values[row][2:] if c.isalpha())
    cut = sb.generate(model, rows, template=tiny.TEMPLATE, max_new_tokens=8, stop=stop).isel(trial=row)
    assert cut.stopped and cut.completion.item() == whole.completion.values[row].split(stop)[0]
    assert float(cut.logprob) == pytest.approx(whole.token_logprob.values[row, : int(cut.n_generated)].mean(), abs=1e-4)
    clean = sb.sweep(rows, sb.Replace(0), model=model, template=tiny.TEMPLATE, positions=["CC"], **READ).clean_logits
    np.testing.assert_allclose(whole.logits, clean, atol=1e-4)


def test_restore_and_knockout_mean_the_span_when_a_position_has_its_name(few, model):
    labelled = sb.tokenize(
        model, tiny.make_rows(12), template=tiny.TEMPLATE, positions={"question": "question[-1]", "CC": "CC"}
    )
    for edit, options in [
        (lambda d: sb.Restore("question", d), {"positions": ["CC"]}),
        (lambda _: sb.Knockout("CC", "question"), {}),
    ]:
        found, expected = (sb.sweep(data, edit(data), layers=[0], **options, **READ) for data in (labelled, few))
        np.testing.assert_allclose(found.logits, expected.logits, atol=1e-4)


def test_generation_continues_from_corrupt_and_knocked_out_prompts(few, model):
    few = few.isel(trial=[0, 1, 2])
    mended = sb.sweep(few, sb.Restore("answer[0]", few.isel(trial=[2])), layers=[2], positions=["FCC"], generate=3)
    cut = sb.sweep(few, sb.Knockout("later", "question", window=2), layers=[2], generate=3)
    for row in range(2):
        prompt, (colon,) = ref.ids_of(few, row), ref.span_of(few, row, "FCC")
        other = [ref.ids_of(few, 2)[ref.span_of(few, 2, "answer")[0]]]
        mending = {
            "edits": {2: ref.put(colon, ref.run(model, prompt)[1][2][colon])},
            "embedding": ref.mean_embeddings(ref.span_of(few, row, "answer")[:1], [other], 1),
        }
        keys = ref.span_of(few, row, "question")
        cutting = {"cut": dict.fromkeys([1, 2], [(q, k) for q in range(keys[-1] + 1, len(prompt)) for k in keys])}
        for result, options in [(mended, mending), (cut, cutting)]:
            ids = list(prompt)
            for _ in range(3):
                ids.append(int(ref.run(model, ids, **options)[0].argmax()))
            assert result.generated.values[row].ravel().tolist() == ids[-3:]


def test_jobs_are_spelled_out_only_as_they_start(ds, tmp_path, monkeypatch):
    made, trial = [], plans.Trial
    monkeypatch.setattr(plans, "Trial", lambda *parts: made.append(1) or trial(*parts))
    stop_after(monkeypatch, 0)
    with pytest.raises(RuntimeError, match="killed"):
        sb.sweep(ds, sb.Replace(0), positions="each", out=tmp_path, **READ)
    assert 0 < len(made) < ds.sizes["trial"] / 10


@pytest.mark.parametrize("is_stored", [False, True])
def test_the_correct_choice_outlasts_a_selection_of_choices(few, is_stored, tmp_path):
    options = {"layers": [1], "positions": ["CC"], "correct": " high", "out": tmp_path if is_stored else None}
    result = sb.sweep(few, sb.Replace(0), **options, **READ)
    gaps = result.logits.sel(choice=" high") - result.logits.sel(choice=" red")
    two = sb.metrics(result.sel(choice=[" high", " red"]))
    np.testing.assert_allclose(two.logit_diff, gaps.mean("trial"), atol=1e-6)
    np.testing.assert_allclose(two.accuracy, (gaps > 0).mean("trial"))
    with pytest.raises(sb.StreambankError, match="lacks the correct choice"):
        sb.metrics(result.sel(choice=[" low", " red"]))


def test_a_label_named_exact_gives_way_only_to_estimates(few):
    few = few.assign_coords(exact=few.label, input_exact=few["size"])
    exact, estimated = (
        sb.sweep(few, sb.Replace(0), method=each, dry_run=True, **READ) for each in ("exact", "gradient")
    )
    assert exact.exact.values.tolist() == estimated.input_input_exact.values.tolist() == few.label.values.tolist()
    assert "exact" not in estimated
