"""The loop of diffusers' training scripts, with a built-in or fused optimizer and 8-bit state."""

import pkgutil

import pytest
import torch

from tests.integrations.configs import check, pairs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pairs()
def test_a_unet_trains_and_resumes(tmp_path, pair):
    import diffusers
    from accelerate import Accelerator

    diffusion = diffusers.DDPMScheduler()
    images = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))

    def train(unet, config, resume):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        optimizer = pkgutil.resolve_name(config.name)(unet.parameters(), **config.options)
        schedule = diffusers.get_scheduler("cosine", optimizer, None, 1, 6)
        unet, optimizer, schedule = accelerator.prepare(unet, optimizer, schedule)
        torch.manual_seed(1)
        if resume:
            accelerator.load_state(tmp_path)
        for batch in range(4 if resume else 0, 8):
            with accelerator.accumulate(unet):
                noise, times = torch.randn_like(images), torch.randint(1000, (2,))
                guess = unet(diffusion.add_noise(images, noise, times), times).sample
                accelerator.backward((guess - noise).square().mean())
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(unet.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            if batch == 3:
                accelerator.save_state(tmp_path)
        return optimizer

    torch.manual_seed(0)
    unet = diffusers.UNet2DModel(
        8, block_out_channels=(24,), down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",), layers_per_block=1, norm_num_groups=4, add_attention=False,
    )  # fmt: skip
    check(train, unet, *pair)
