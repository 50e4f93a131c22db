"""DETR: `python -m examples.live_detection`.

Its loss matches predictions to objects with SciPy, and each image has its own number of them.
"""

import torch
import transformers as hf

from examples import loop


def objects() -> dict[str, torch.Tensor]:
    count = int(torch.randint(1, 5, ()))
    return {"class_labels": torch.randint(3, (count,)), "boxes": 0.2 + torch.rand(count, 4) / 4}


def train(wrap=loop.COMPILE) -> loop.Run:
    torch.manual_seed(0)
    backbone = hf.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2], out_features=["stage2"]
    )
    sizes = {"d_model": 32, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "num_queries": 20}
    config = hf.DetrConfig(backbone_config=backbone, num_labels=3, **sizes)
    model = wrap(hf.DetrForObjectDetection(config))

    def loss() -> torch.Tensor:
        return model(torch.randn(2, 3, 128, 128), labels=[objects(), objects()]).loss

    return loop.train(model, loss)


if __name__ == "__main__":
    print(train())
