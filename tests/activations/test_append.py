"""A finished store stays usable through appends, new labels, and their failures and races."""

import contextlib
import json
import random
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import tiny
import xarray as xr
from stores import assert_same_activations, snapshot, stop_after

import streambank as sb
from streambank.activations import extraction, labelling
from streambank.store.files import LocalFiles
from streambank.store.plan import read_record, write_record
from streambank.store.store import ShardWriter, Store

ROWS = tiny.make_rows(200)  # those of the `ds` fixture, which one call made


@pytest.fixture(scope="module")
def first_rows(extract, tmp_path_factory):
    extract(path := tmp_path_factory.mktemp("first"), ROWS[:20])
    return path


@pytest.fixture
def out(first_rows, tmp_path):
    """A finished store of 20 rows, whose shard of `resid` has room for 12 more."""
    return shutil.copytree(first_rows, tmp_path / "acts")


def assert_holds(path, ds, trials):
    found, expected = sb.open(path), ds.isel(trial=list(trials))
    assert found.question.values.tolist() == expected.question.values.tolist()
    assert_same_activations(found, expected)
    xr.testing.assert_identical(xr.open_zarr(path).load(), found.load())
    assert not sb.verify(path)


def fail_append(extract, out, rows, monkeypatch, jobs=0):
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="killed"):
        done = stop_after(patch, jobs)
        extract(out, rows, append=True)
    return done


def test_an_append_adds_what_the_store_lacks_counting_repeats(extract, ds, out):
    draw, trials, opened = random.Random(0), list(range(20)), []
    for _ in range(6):
        asked = draw.choices(range(10, 45), k=draw.randint(1, 25))
        held, before = Counter(trials), len(trials)
        for row in asked:
            held[row] -= 1
            trials += [row] * (held[row] < 0)
        rows = [ROWS[row] for row in asked]
        assert extract(out, rows, append=True, dry_run=True).attrs["trials"] == len(trials) - before
        opened.append(extract(out, rows, append=True))
    assert_holds(out, ds, trials)
    for early in opened:
        expected = ds.isel(trial=trials[: early.sizes["trial"]])
        assert_same_activations(early, expected)
        np.testing.assert_array_equal(early.token_id, expected.token_id[:, : early.sizes["token"]])
    files = snapshot(out)
    assert extract(out, [ROWS[row] for row in trials]).sizes["trial"] == len(trials)
    extract(out, [ROWS[row] for row in reversed(trials)], append=True)
    assert snapshot(out) == files


def test_an_append_keeps_how_cells_were_typed(extract, model, tmp_path):
    lines = ["question,answer,weight", *(f"red {i}?,blue,{i}.50" for i in range(6))]
    for stop in (3, 7):
        (tmp_path / "rows.csv").write_text("\n".join(lines[:stop]))
        found = extract(tmp_path / "acts", tmp_path / "rows.csv", append=True)
    expected = sb.tokenize(model, tmp_path / "rows.csv", template=tiny.TEMPLATE)
    assert found.as_typed.values.tolist() == expected.as_typed.values.tolist()


def test_rows_are_known_after_their_labels_change(extract, out):
    sb.add_labels(out, label=[7] * 20, extra=range(20), overwrite=True)
    assert extract(out, ROWS[:25], append=True).label.values.tolist() == [7] * 20 + [0, 1, 0, 1, 0]
    sb.add_labels(out, label=[8] * 25, overwrite=True)
    assert extract(out, ROWS[:26], append=True).sizes["trial"] == 26
    assert extract(out, [row | {"label": 8} for row in ROWS[:25]], append=True).sizes["trial"] == 26
    odd = [*ROWS[:26], ROWS[26] | {"size": "unknown"}, ROWS[27] | {"label": None}]  # text, and floats with a gap
    assert [extract(out, rows, append=True).sizes["trial"] for rows in (odd, odd, ROWS[:26])] == [28] * 3


def test_the_same_prompt_with_other_labels(extract, out):
    corrected = [ROWS[0] | {"label": 5}, *ROWS[1:25]]
    for rows in (corrected, [row | {"label": 5} for row in ROWS[:25]], [row | {"new": 1} for row in ROWS[:20]]):
        with pytest.raises(sb.StreambankError, match=r"different labels \((label|new)\)"):
            extract(out, rows, append=True)
    assert extract(out, corrected[:1], append=True).label.values[[0, -1]].tolist() == [0, 5]
    assert extract(out, [*ROWS[:20], ROWS[1] | {"label": 6}], append=True).label.values[20:].tolist() == [5, 6]


@pytest.mark.parametrize("recorded", [True, False])
def test_another_tokenizer_is_refused(extract, out, model, tmp_path, recorded):
    if not recorded:
        body = read_record(LocalFiles(out), "plan-0")
        del body["attrs"]["tokenizer_id"]
        write_record(LocalFiles(out), "plan-0", body, replace=True)
    with pytest.raises(sb.StreambankError, match="different tokenizer"):
        extract(out, ROWS[20:25], append=True, tokenizer=tiny.make_tokenizer(size=300))
    moved = shutil.copytree(model, tmp_path / "moved")
    assert extract(out, ROWS[20:25], append=True, tokenizer=str(moved)).sizes["trial"] == 25


def test_a_failed_append_leaves_the_store_open_to_every_call_and_resumes(extract, ds, out, monkeypatch):
    done = fail_append(extract, out, ROWS, monkeypatch, jobs=1)
    assert_holds(out, ds, range(20))
    assert extract(out, ROWS[:20]).sizes["trial"] == 20
    sb.add_labels(out, early=np.ones(20))
    (out / "tokens/embed/c/0/0").unlink()
    assert sb.verify(out, repair=True) == ["tokens/embed/c/0/0"]
    assert 0 < extract(out, ROWS, append=True, dry_run=True).attrs["trials"] < 180
    rest = stop_after(monkeypatch, 99)
    assert extract(out, ROWS, append=True).early.sum() == 20
    assert sorted(done + rest) == list(range(1, len(Store(out).plan.jobs)))
    assert_holds(out, ds, range(200))


def test_another_append_replaces_a_failed_one_whose_jobs_still_write(extract, ds, out, monkeypatch):
    late, put = [], ShardWriter.put
    with monkeypatch.context() as patch:
        patch.setattr(ShardWriter, "put", lambda *args: late.append(args) or put(*args))
        fail_append(extract, out, ROWS[100:], monkeypatch, jobs=1)
    extract(out, ROWS[20:23], append=True)
    assert [file.name for file in out.glob("resid/c/*") if list(file.glob("*/*/*"))] == ["0"]
    for args in late:
        put(*args)
    assert_holds(out, ds, range(23))
    extract(out, ROWS[23:90], append=True)
    assert_holds(out, ds, range(90))


def test_an_append_that_is_replaced_as_it_runs_says_so(extract, ds, out, monkeypatch):
    run_jobs = extraction.Extractor.run

    def overtaken(extractor, store, plan, numbers, *args):
        if numbers:
            monkeypatch.undo()
            extract(out, ROWS[50:55], append=True)
        run_jobs(extractor, store, plan, numbers, *args)

    monkeypatch.setattr(extraction.Extractor, "run", overtaken)
    with pytest.raises(sb.StreambankError, match="replaced this one"):
        extract(out, ROWS[20:30], append=True)
    assert_holds(out, ds, [*range(20), *range(50, 55)])


class Killed(BaseException):
    pass


@pytest.mark.parametrize("seed", range(6))
def test_a_kill_at_any_write(extract, ds, out, tmp_path, monkeypatch, seed):
    """Each seed draws from its own sixth of the writes."""
    write, writes, limit = LocalFiles.write, [], [np.inf]

    def counted(self, key, *args, **options):
        writes.append(key)
        if len(writes) > limit[0]:
            raise Killed
        return write(self, key, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(LocalFiles, "write", counted)
        extract(shutil.copytree(out, tmp_path / "rehearsal"), ROWS[:40], append=True)
        limit[0] = int((seed + random.Random(seed).random()) * len(writes) / 6)
        writes.clear()
        with pytest.raises(Killed):
            extract(out, ROWS[:40], append=True)
    count = sb.open(out).sizes["trial"]
    assert count in (20, 40) and not sb.verify(out)
    assert_same_activations(sb.open(out), ds.isel(trial=slice(count)))
    added = range(20, 40) if seed % 2 else range(60, 65)
    extract(out, [ROWS[row] for row in added], append=True)
    assert_holds(out, ds, sorted({*range(count), *added}))


@pytest.mark.parametrize("then", [range(20, 100), range(150, 155)])
def test_an_unfinished_append_that_the_plan_lists_among_its_own_jobs(extract, ds, out, monkeypatch, then):
    def begin_in_the_plan(store, new, extractor):
        store.plan = replace(store.plan, pending=new.pending(store))
        table, plan = new.table_after(store), store.plan.with_pending()
        store.revise(plan, table)
        extractor.run(store, plan, list(range(1, len(plan.jobs))), None)

    with monkeypatch.context() as patch:
        patch.setattr(extraction, "_append", begin_in_the_plan)
        fail_append(extract, out, ROWS[20:100], monkeypatch, jobs=0)
    assert "pending" not in json.loads((out / "_records/plan-1.json").read_text())["body"]
    assert_holds(out, ds, range(20))
    extract(out, [ROWS[row] for row in then], append=True)
    assert_holds(out, ds, [*range(20), *then])


def test_labels_and_appends_that_race(extract, ds, out, monkeypatch):
    commit = ShardWriter.commit
    with monkeypatch.context() as patch:
        patch.setattr(ShardWriter, "commit", lambda *args: (sb.add_labels(out, during=np.ones(20)), commit(*args)))
        assert extract(out, ROWS[:25], append=True).during.sum() == 20
    column = labelling._column
    monkeypatch.setattr(labelling, "_column", lambda *args: (extract(out, ROWS[:30], append=True), column(*args))[1])
    with pytest.raises(sb.StreambankError, match="just appended"):
        sb.add_labels(out, late=np.ones(25))
    assert_holds(out, ds, range(30))


def test_a_label_that_lacks_trials_is_found_and_repaired(out):
    store = Store(out)
    store.revise(store.plan, xr.Dataset(coords={"short": ("trial", [1, 2])}))
    store.finish()
    with pytest.raises(sb.DamagedStoreError, match="--repair"):
        sb.open(out)
    assert sb.verify(out) == sb.verify(out, repair=True) == ["short/c/0"]
    np.testing.assert_array_equal(sb.open(out).short, [1, 2] + [np.nan] * 18)


def test_records_do_not_pile_up(extract, out):
    def records():
        return sum(size for _, size in snapshot(out / "_records").values())

    before = records()
    for stop in range(21, 27):
        extract(out, ROWS[:stop], append=True)
    assert records() < 2 * before


@pytest.mark.parametrize("template", [tiny.TEMPLATE, "Another prompt: {question}"])
def test_labels_from_another_run_go_to_their_own_rows(out, model, template):
    whole = sb.tokenize(model, ROWS[:20], template=template)
    assert (sb.add_labels(out, asked=whole.question[::-1]).asked == whole.question.values).all()
    filtered, same_prompts = sb.tokenize(model, ROWS[1:20:2], template=template), template == tiny.TEMPLATE
    with contextlib.nullcontext() if same_prompts else pytest.raises(sb.StreambankError, match="same rows"):
        found = sb.add_labels(out, odd=filtered.question)
        assert found.odd.values.tolist() == [row["question"] * row["label"] for row in ROWS[:20]]


def test_labels_for_some_of_a_prompts_repeats_are_refused(extract, out, model):
    extract(out, [ROWS[3]] * 2, append=True)
    with pytest.raises(sb.StreambankError, match="2 times"):
        sb.add_labels(out, n=sb.tokenize(model, ROWS[3:4], template=tiny.TEMPLATE).n_tokens)
