"""The evaluations that a run makes as it trains."""

import logging

from triga.bad_values import BadValueLog, check_policy
from triga.config import Config
from triga.results import scores
from triga.results.folder import RunFolder
from triga.runner import evaluation
from triga.runner.step_log import Metrics, StepLog
from triga.workers.runtime import EvalSet, Runtime

logger = logging.getLogger(__name__)


class Evaluator:
    """The part of the runner that runs and stores a step's evaluations when they are due, and knows which step has
    scored best.
    """

    def __init__(
        self, config: Config, folder: RunFolder, runtime: Runtime, log: StepLog, bad_values: BadValueLog
    ) -> None:
        self._config, self._folder, self._runtime = config, folder, runtime
        self._log, self._bad_values = log, bad_values
        self._best = folder.best() if config.run.keep_best else None
        """Under `run.keep_best`, the score and the step of the best evaluation so far."""

    @property
    def best_step(self) -> int | None:
        return self._best[1] if self._best else None

    def is_due(self, step: int) -> bool:
        run = self._config.run
        has_evaluation = self._runtime.spec.eval or self._runtime.eval_sets
        if not (run.eval_every and has_evaluation):
            return False
        return step == run.steps or (step % run.eval_every == 0 and (step > 0 or run.eval_at_start))

    async def run(self, step: int) -> Metrics:
        """Evaluate the weights that the engines have, if this step is due."""
        if not self.is_due(step):
            return {}
        config, runtime = self._config, self._runtime
        metrics: Metrics = {}
        with self._log.timed(metrics, "eval"):
            self._log.display.doing("evaluating", announce=step == 0)
            for eval_set in evaluation.own_and_named(config, runtime):
                metrics |= await self._evaluate(eval_set, step)
            if config.collecting.expert_acts and runtime.spec.eval:
                metrics["eval/loss"] = await evaluation.held_out_loss(config, runtime)
        score = scores.score({"step": step, **metrics})
        if config.run.keep_best and score and (self._best is None or score > self._best[0]):
            self._best = score, step
        return metrics

    async def _evaluate(self, eval_set: EvalSet, step: int) -> Metrics:
        place = eval_set.place(f"step_{step}")
        recordings = self._folder.recordings(place)
        try:
            report, episodes = await evaluation.evaluate(eval_set, self._runtime, step, recordings, self._bad_values)
        except evaluation.Unscored as error:
            logger.warning(f"{place}: {error}")
            return {evaluation.metric_name(eval_set.name, "failed_episodes"): error.failed}
        check_policy(episodes, step, self._config.trainer.precision)
        self._folder.write_evaluation(place, report)
        return evaluation.metrics(eval_set.name, report)
