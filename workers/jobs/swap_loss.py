"""How far a swap within a subspace leaves each trial's choices from their target, and the gradient of that."""

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from streambank.workers.engine.gradients import GradientPasses
from streambank.workers.engine.runner import Runner
from streambank.workers.engine.runs import NO_TOKENS, Capture, Edit, Op, Run
from streambank.workers.jobs.batch import Batch, sources_of
from streambank.workers.jobs.cells import Placed, Trial
from streambank.workers.jobs.reader import require_finite
from streambank.workers.model.devices import upload

log = logging.getLogger("streambank")
Swap = tuple[Run, Sequence[Edit]]  # a trial's clean run, and the edits that put in all of its donor's values


class SwapLoss:
    """Clean and donor runs are made once and kept, so a step computes only what follows the swap.

    Those that don't fit in memory are made again for each step that uses them, which changes no result.
    """

    def __init__(
        self,
        runner: Runner,
        trials: Sequence[Trial],
        swap: Placed,
        choices: np.ndarray,
        targets: np.ndarray,
        batch: int,
    ) -> None:
        """`choices` has token ids and `targets` probabilities, by trial and choice. A step has up to `batch` trials."""
        self.runner, self.trials, self.swap, self.choices, self.targets = runner, trials, swap, choices, targets
        swap.intervention.load(runner, swap)
        self.sites = {site for each in swap.sites for site in (each, each.stream) if site}
        self.sources = [sources_of(trial, [], swap) for trial in trials]
        lengths = [[len(trial.tokens), *map(len, own.values())] for trial, own in zip(trials, self.sources)]
        slots, room = np.array(list(map(sum, lengths))), runner.budget.bank_tokens(self.sites)
        if slots.sum() > room:
            log.info("Not all clean runs fit in memory. The rest are made again at each step, which is slower.")
        one_step = int(np.sort(slots)[-batch:].sum()) if slots.sum() > room else 0
        kept = np.flatnonzero(slots.cumsum() <= room - one_step).tolist()
        self.engine = runner.engine(max(map(max, lengths)), int(slots[kept].sum()) + one_step)
        self.passes = GradientPasses(runner, self.engine, swap.sites)
        self.kept = self._prepare(kept)

    def _prepare(self, rows: Sequence[int]) -> dict[int, Swap]:
        if not rows:
            return {}
        batch, trials = Batch(self.runner, self.engine, self.sites), [self.trials[row] for row in rows]
        batch.run_sources({key: prompt for row in rows for key, prompt in self.sources[row].items()}.values())
        runs = [batch.clean_run(trial, []) for trial in trials]
        if self.passes.are_packed:
            # The last block computes only what is captured, and a swap of its output starts from that.
            tokens = [np.arange(len(run.tokens)) if batch.last in self.sites else NO_TOKENS for run in runs]
            batch.share_prefixes(runs)
            batch.run(runs, [Capture([batch.last], tokens)], keep=True, sites=self.sites)
        cells = [self.swap.cell(t, self.swap.positions[0], run, batch.unedited) for t, run in zip(trials, runs)]
        return {row: (run, self.swap.intervention.edits(cell)) for row, run, cell in zip(rows, runs, cells)}

    def with_gradient(self, basis: Tensor, rows: np.ndarray) -> tuple[float, Tensor]:
        """The mean loss of these trials, and its gradient by the orthonormal `basis` (direction, width)."""
        with self.engine.forgetting():
            made = self._prepare(sorted(set(rows.tolist()) - set(self.kept)))
            swaps = [self.kept.get(row) or made[row] for row in rows.tolist()]
            sizes = [self.passes.size(run.edited(edits)) for run, edits in swaps]
            limit = partial(self.passes.limit, max(len(run.tokens) for run, _ in swaps))
            parts = self.runner.batches(sizes, limit, lambda at: self._sums(basis, swaps[at], rows[at]))
            loss, gradient = (torch.stack(each).sum(0) / len(rows) for each in zip(*parts))
        require_finite(np.append(gradient.numpy(), loss.item()), self.runner)
        return loss.item(), gradient

    def _sums(self, basis: Tensor, swaps: Sequence[Swap], rows: np.ndarray) -> tuple[Tensor, Tensor]:
        basis = basis.detach().requires_grad_()

        def put_within(values: Tensor, others: Tensor) -> Tensor:
            own = basis.to(values.device)
            return values + (others - values) @ own.T @ own

        def narrowed(edit: Edit) -> Edit:
            assert isinstance(edit.op, Op)
            return edit._replace(op=edit.op._replace(function=put_within))

        runs = [run.edited(list(map(narrowed, edits))) for run, edits in swaps]
        last_tokens = Capture((), [np.array([len(run.tokens) - 1]) for run in runs], list(self.choices[rows, None]))
        logits = self.passes.of(runs).forward(last_tokens)
        with torch.enable_grad():
            scores = logits.gather(1, upload(self.choices[rows], logits.device)).log_softmax(1)
            targets = upload(self.targets[rows].astype(np.float32), logits.device)
            loss = torch.nn.functional.kl_div(scores, targets, reduction="sum")
            (gradient,) = torch.autograd.grad(loss, basis, materialize_grads=True)
        return loss.detach().cpu(), gradient
