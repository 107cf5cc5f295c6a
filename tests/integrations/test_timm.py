"""timm's optimizer factory with layer decay. `make timm` builds the environment that this needs."""

import pytest
import torch

import truestep as ts
from tests.integrations.configs import Config, check

pytestmark = pytest.mark.slow
IMAGES = torch.randn(6, 4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def vit():
    from timm.models.vision_transformer import VisionTransformer

    from truestep.integrations.timm import register

    register()
    torch.manual_seed(0)
    sizes = {"embed_dim": 40, "depth": 3, "num_heads": 2, "num_classes": 5}
    return VisionTransformer(img_size=8, patch_size=4, qkv_bias=False, **sizes)


@pytest.mark.parametrize(
    ("plain", "ours"),
    [("adamw", "ts-adamw"), ("lion", "ts-lion"), ("nadamw", "fuse nadamw")],
)
def test_layer_decay_with_timms_scheduler(tmp_path, vit, plain, ours):
    from timm.optim import create_optimizer_v2
    from timm.scheduler import CosineLRScheduler

    def train(model, config, resume):
        *fuse, name = config.name.split()
        settings = {"lr": 1e-3, "weight_decay": 0.05, "layer_decay": 0.75}
        if fuse:
            optimizer = ts.fuse(create_optimizer_v2(model, name, **settings), **config.options)
        else:
            optimizer = create_optimizer_v2(model, name, **settings, **config.options)
        scheduler = CosineLRScheduler(optimizer, t_initial=8, t_in_epochs=False)
        if resume:
            for part, saved in zip((model, optimizer), torch.load(tmp_path / "half.pt")):
                part.load_state_dict(saved)
        for step in range(3 if resume else 0, 6):
            scheduler.step_update(step)
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(IMAGES[step]), torch.arange(4)).backward()
            optimizer.step()
            if step == 2:
                torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "half.pt")
        return optimizer

    optimizer = check(train, vit, Config(plain, {}), Config(ours, {}))
    assert len({group["lr"] for group in optimizer.param_groups}) == 5


def test_every_registered_name_steps_on_the_kernels(vit):
    from timm.optim import create_optimizer_v2, list_optimizers

    names = list_optimizers("ts-*")
    assert len(names) == len(set(ts.optim.__all__) - {"RuleOptimizer", "Rprop"})
    vit(IMAGES[0]).sum().backward()
    for name in names:
        matrices = [param for param in vit.parameters() if param.ndim == 2]
        optimizer = create_optimizer_v2(matrices if "muon" in name else vit, name, weight_decay=0.1)
        optimizer.step()
        assert ts.explain(optimizer).fused_fraction == 1, name
