"""Wav2Vec2 with CTC: `python -m examples.live_speech`.

SpecAugment draws from NumPy, layers are dropped at random, and each batch has its own length.
"""

import numpy
import torch
import transformers as hf

from examples import loop


def train(wrap=loop.COMPILE) -> loop.Run:
    numpy.random.seed(0)
    torch.manual_seed(0)
    config = hf.Wav2Vec2Config(
        hidden_size=48, intermediate_size=192, num_attention_heads=2, conv_dim=(16,) * 7
    )
    model = hf.Wav2Vec2ForCTC(config)
    model.freeze_feature_encoder()
    model = wrap(model)

    def loss() -> torch.Tensor:
        audio = torch.randn(4, int(torch.randint(24_000, 32_000, ())))
        return model(audio, labels=torch.randint(1, config.vocab_size, (4, 12))).loss

    return loop.train(model, loss)


if __name__ == "__main__":
    print(train())
