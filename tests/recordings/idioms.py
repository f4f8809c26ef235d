"""Small jobs, each in a style that scripts are written in. `python idioms.py NAME [BATCH]` runs one."""

import copy
import sys

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset


def train(model, loss_of, optimizer=None, steps=3):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of().backward()
        optimizer.step()


def encoder(batch):
    """Dropout, a padding mask, autocast, and an optimizer that is made before the model moves."""
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model = nn.ModuleList([nn.Embedding(5000, 256), nn.TransformerEncoder(layer, 2), nn.Linear(256, 5000)])
    model[2].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    model.to(0)
    ids = torch.randint(5000, (batch, 256)).cuda()

    def loss():
        with torch.autocast("cuda", torch.bfloat16):
            hidden = model[1](model[0](ids), src_key_padding_mask=ids == 0)
            return F.cross_entropy(model[2](hidden).flatten(0, 1), ids.flatten())

    train(model, loss, optimizer)


def autoencoder(batch):
    """Channels last, upsampling, group norm, a squared error, and a deep copy as a moving average."""
    layers = [nn.Conv2d(3, 64, 3, 2, 1), nn.GroupNorm(8, 64), nn.SiLU(), nn.MaxPool2d(2), nn.Conv2d(64, 64, 3, 1, 1)]
    model = nn.Sequential(*layers, nn.Upsample(scale_factor=4, mode="bilinear"), nn.Conv2d(64, 3, 1))
    model = model.to("cuda", memory_format=torch.channels_last)
    _average, images = copy.deepcopy(model), torch.cuda.FloatTensor(batch, 3, 128, 128)
    train(model, lambda: F.mse_loss(model(images), images))


def checkpointed(batch):
    """Built on the card, with attention and RMSNorm under both kinds of checkpoint."""
    with torch.device("cuda"):
        blocks = nn.ModuleList(nn.ModuleList([nn.RMSNorm(512), nn.Linear(512, 1536)]) for _ in range(4)).half()
        x = torch.randn(batch, 1024, 512, dtype=torch.float16, requires_grad=True)

    def run(block, x):
        query, key, value = block[1](block[0](x)).unflatten(2, (3, 8, 64)).permute(2, 0, 3, 1, 4)
        return x + F.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)

    def loss():
        hidden = x
        for index, block in enumerate(blocks):
            hidden = checkpoint(run, block, hidden, use_reentrant=index % 2 == 0)
        return hidden.float().square().mean()

    train(blocks, loss, torch.optim.SGD(blocks.parameters(), 0.1, momentum=0.9))


def recurrent(batch):
    model = nn.ModuleList([nn.LSTM(128, 256, 2, batch_first=True), nn.Linear(256, 4000)]).cuda()
    x, labels = torch.randn(batch, 200, 128, device="cuda"), torch.zeros(batch * 200, dtype=torch.long, device="cuda")
    train(model, lambda: F.cross_entropy(model[1](model[0](x)[0]).flatten(0, 1), labels))


def generating(batch):
    """transformers builds on the meta device, loads in threads, and generates under inference_mode."""
    import tempfile

    import transformers

    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "num_hidden_layers": 2}
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, eos_token_id=None)).save_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16, device_map="cuda")
    model.set_attn_implementation("eager")  # otherwise a value decides on the mask, and the double has no values
    with torch.inference_mode():
        model.generate(torch.ones(batch, 512, dtype=torch.long, device=model.device), max_new_tokens=3)


def accumulating(batch):
    """A step only after 16 batches, and a loader of a million samples."""
    model = nn.Linear(2048, 2048).cuda()
    optimizer, data = torch.optim.Adam(model.parameters()), TensorDataset(torch.zeros(1, 2048).expand(1_000_000, -1))
    for _ in range(1000):
        for index, (x,) in enumerate(DataLoader(data, batch, num_workers=2, pin_memory=True)):
            model(x.cuda()).sum().backward()
            if index % 16 == 15:
                optimizer.step()
                optimizer.zero_grad()


def leaking(batch):
    model, kept = nn.Linear(1024, 1024).cuda(), []

    def loss():
        kept.append(model(torch.ones(batch, 1024, device="cuda")))  # the leak
        return kept[-1].sum()

    train(model, loss, steps=10**9)


def contrastive(batch):
    """Its memory grows with the square of the batch."""
    model = nn.Linear(64, 64).cuda()

    def loss():
        x = model(torch.ones(batch, 64, device="cuda"))
        return F.cross_entropy(x @ x.T, torch.arange(batch, device="cuda"))

    train(model, loss)


def sample_by_sample(batch):
    model = nn.Conv2d(3, 256, 1).cuda()
    train(
        model, lambda: sum(model(torch.ones(1, 3, 256, 256, device="cuda")).exp().sum() for _ in range(batch)), steps=2
    )


def reading_values(batch):
    labels = torch.tensor([0, 1, 1, 0, 1], device="cuda")
    assert labels.sum().item() == 3 and labels.nonzero().flatten().tolist() == [1, 2, 4]
    labels[labels == 0] = 7
    assert labels.cpu().tolist() == [7, 1, 1, 7, 1] and len(labels.unique()) == 2
    model, scaler = nn.Linear(64, 1).cuda(), torch.amp.GradScaler()
    optimizer = torch.optim.Adam(model.parameters())
    scores = model(torch.ones(1000, 64, device="cuda")).flatten()
    chosen = torch.ones(1000, 4096, device="cuda")[scores > 0.5]  # by made-up values
    loss = (chosen * 2).mean() + scores.mean()
    assert torch.isfinite(loss) and loss.device.type == "cuda" and f"{loss:.1f}" and repr(loss)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    assert optimizer.state, "the scaler skipped the step"
    assert "T4" in torch.cuda.get_device_name() and not torch.cuda.is_bf16_supported(including_emulation=False)
    assert torch.empty(3, device="meta").device.type == "meta"


def older_habits(batch):
    """Each of these works on a card."""
    model = nn.DataParallel(nn.Linear(8, 8)).cuda()
    assert isinstance(model(torch.ones(batch, 8)), torch.cuda.FloatTensor)
    assert torch.compile(model)._orig_mod is model
    torch.save({"model": model.module, "rng": torch.get_rng_state()}, "all.pt")
    for place in (None, lambda storage, where: storage if where == "cpu" else storage.cuda()):
        saved = torch.load("all.pt", place, weights_only=False)
        assert saved["model"].weight.is_cuda and not saved["rng"].is_cuda
    scores, lengths = model(torch.ones(6, 2, 8)).log_softmax(-1), torch.full((2,), 3)
    F.ctc_loss(scores, torch.ones(2, 3, dtype=torch.long).cuda(), 2 * lengths, lengths).backward()
    torch.func.vmap(torch.func.grad(lambda x: x.sin().sum()))(torch.linalg.inv(model.module.weight))
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    assert torch.zeros(1).is_cuda
    if hasattr(torch.backends, "fp32_precision"):
        torch.backends.cuda.matmul.fp32_precision = "tf32"


def evaluated_encoder(batch):
    """The fused paths. Padding alone makes a nested tensor, and with a mask every score is held."""
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2).cuda().eval()
    x = torch.ones(batch, 1024, 64, device="cuda")
    with torch.no_grad():
        model(x, src_key_padding_mask=x[..., 0] == 0)
        model(x, mask=torch.zeros(1024, 1024, device="cuda"))


def ranking(batch):
    """A running sum converts its whole input first."""
    (torch.ones(batch, 1_000_000, device="cuda") > 0).cumsum(1)


def own_sampler(batch):
    """Its evaluation takes the most, comes after 1,000 steps, and needs a prediction for every sample."""
    model, data = nn.Linear(8, 4096).cuda(), torch.ones(6000, 8)
    optimizer = torch.optim.SGD(model.parameters())
    for x in DataLoader(data, batch_sampler=[range(batch)] * 1000):
        model(x.cuda()).sum().backward()
        optimizer.step()
    with torch.no_grad():
        assert len(torch.cat([model(x.cuda()) for x in DataLoader(data, 1000)])) == len(data)


def counted_steps(batch):
    """It counts on its loader never running out."""
    model, batches = nn.Linear(8, 8).cuda(), iter(DataLoader(torch.ones(1000, 8), batch))
    train(model, lambda: model(next(batches).cuda()).sum(), steps=20)


if __name__ == "__main__":
    globals()[sys.argv[1]](int(sys.argv[2]) if sys.argv[2:] else 16)
