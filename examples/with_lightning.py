"""Lightning, with accumulation, clipping and bf16: `python -m examples.with_lightning`."""

import lightning
import torch

import tracesplit
from examples import tiny


class Task(lightning.LightningModule):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model
        self.losses: list[float] = []

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return self.model(**batch).loss

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = self(batch)
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch: dict[str, torch.Tensor]) -> None:
        self.log("validation_loss", self(batch), batch_size=4)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-2)


def fit(task: Task, epochs: int = 2, checkpoint: str | None = None) -> lightning.Trainer:
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=0.1,
        precision="bf16-mixed",
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(task, tiny.batches(10), tiny.batches(2, seed=1), ckpt_path=checkpoint)
    return trainer


if __name__ == "__main__":
    task = Task(tracesplit.compile(tiny.llama(), budget="60%"))
    fit(task)
    print(task.losses, tracesplit.last_split(task.model))
