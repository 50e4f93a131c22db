"""Runs a transformers Trainer, with the allocator as the judge of each step."""

from benchmarks.memory import peak_of


def measured(trainer, **options):
    """Trains. Returns the logged losses and norms, and the peak of each step's two passes."""
    peaks, step, prepare = [], trainer.training_step, trainer._prepare_inputs

    def training_step(model, inputs, *rest):
        prepared, losses = prepare(inputs), []  # GRPO generates here.
        trainer._prepare_inputs = lambda inputs: prepared
        peaks.append(peak_of(lambda: losses.append(step(model, inputs, *rest))))
        trainer._prepare_inputs = prepare
        return losses[0]

    trainer.training_step = training_step
    trainer.train(**options)
    names = ("loss", "eval_loss", "grad_norm")
    return [[entry.get(name) for name in names] for entry in trainer.state.log_history], peaks
