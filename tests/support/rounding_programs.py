"""Small programs for the live audit. A faulty one has a line marked `# origin`, and takes `fixed`. Model-labelled."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

FAULTY, HEALTHY = {}, {}


def faulty(program):
    FAULTY[program.__name__] = program
    return program


def healthy(program):
    HEALTHY[program.__name__] = program
    return program


def bf16(enabled=True):
    return torch.autocast("cpu", torch.bfloat16, enabled=enabled)


def mlp(inputs=8, outputs=1, width=32):
    return nn.Sequential(nn.Linear(inputs, width), nn.GELU(), nn.Linear(width, outputs))


def fit(model, loss_of, steps=8, lr=0.05):
    optimizer = torch.optim.SGD(model.parameters(), lr)
    losses = []
    for _ in range(steps):
        loss = loss_of()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@faulty
def saturated_scores_tie(fixed):
    model = mlp().bfloat16()
    with torch.inference_mode():
        logits = model(torch.randn(40, 50, 8).bfloat16())[..., 0].float() * 4 + 7
        scores = (logits if fixed else logits.bfloat16()).sigmoid()  # origin
        return scores.topk(5).indices.tolist()


@faulty
def similarities_tie_in_a_sort(fixed):
    model = mlp(outputs=16)
    with torch.no_grad():
        vectors = F.normalize(model(torch.randn(120, 8)) + 3, dim=1)
        with bf16(not fixed):
            similarity = vectors[:20] @ vectors[20:].T  # origin
        return similarity.argsort(descending=True)[:, :3].tolist()


@faulty
def ranks_by_comparison(fixed):
    model = mlp()
    with torch.no_grad():
        logits = model(torch.randn(64, 50, 8))[..., 0] * 4 + 7
        scores = (logits if fixed else logits.bfloat16()).sigmoid()  # origin
        ranks = (scores > scores[:, :1]).sum(1) + 1
        return (1 / ranks).mean().item()


@faulty
def timesteps_are_cast(fixed):
    model = mlp(inputs=16).bfloat16()

    def loss():
        steps = torch.randint(1000, [32, 1])
        times = steps.float() if fixed else steps.bfloat16()  # origin
        waves = (times.float() * torch.linspace(0.1, 1, 16)).sin()
        return F.mse_loss(model(waves.bfloat16()).float(), (steps * 0.7).sin())

    return fit(model, loss)


@faulty
def positions_index_a_table(fixed):
    table = nn.Embedding(2049, 4)
    with torch.no_grad():
        positions = torch.arange(2048, dtype=torch.float32 if fixed else torch.bfloat16)  # origin
        return table(positions.long()).sum(0).tolist()


@faulty
def the_default_dtype_is_bf16(fixed):
    torch.set_default_dtype(torch.bfloat16)
    try:
        positions = torch.arange(2048.0, dtype=torch.float32 if fixed else None)  # origin
        return positions.float().cos().tolist()
    finally:
        torch.set_default_dtype(torch.float32)


@faulty
def sequence_logps_are_summed(fixed):
    policy = nn.Sequential(nn.Embedding(32, 16), nn.Linear(16, 32))
    reference = copy.deepcopy(policy).requires_grad_(False)

    def logps(model, tokens):
        with bf16():
            logits = model(tokens)
        each = logits.float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
        return (each if fixed else each.bfloat16()).sum(-1).float()  # origin

    def loss():
        tokens = torch.randint(32, [2, 8, 300])
        chosen, rejected = logps(policy, tokens) - logps(reference, tokens)
        return -F.logsigmoid(0.5 * (chosen - rejected)).mean()

    return fit(policy, loss, lr=1e-3)


@faulty
def a_schedule_is_multiplied_up(fixed):
    model = mlp()
    betas = torch.linspace(1e-4, 2e-2, 200)
    alphas = (1 - betas).to(torch.float32 if fixed else torch.bfloat16)  # origin
    noise_level = (1 - alphas.float().cumprod(0)).sqrt()

    def loss():
        x, noise = torch.randn(2, 64, 8)
        level = noise_level[torch.randint(20, [64, 1])]
        with bf16():
            predicted = model(x + level * noise)
        return (predicted.float() * level * 10 - 1).square().mean()

    return fit(model, loss)


@faulty
def a_variance_cancels_and_is_printed(fixed):
    model = mlp()
    with torch.no_grad():
        values = model(torch.randn(200, 8, 8))[..., 0] * 5 + 100
        values = values if fixed else values.bfloat16()
        variance = values.square().mean(1) - values.mean(1).square()  # origin
        return str(variance[:4])


@faulty
def an_update_by_hand(fixed):
    weight = torch.zeros(16, requires_grad=True)
    for _ in range(5):
        with bf16(not fixed):
            angles = (2000 * torch.rand(32, 1)) @ torch.linspace(0, 1, 16)[None]  # origin
        (angles.float().sin() @ weight - 1).square().mean().backward()
        with torch.no_grad():
            weight -= 0.1 * weight.grad
        weight.grad = None
    return weight.tolist()


@faulty
def a_closure_with_a_scaled_loss(fixed):
    model = mlp(inputs=16)
    optimizer = torch.optim.Adam(model.parameters())

    def closure():
        optimizer.zero_grad()
        with bf16(not fixed):
            angles = (2000 * torch.rand(32, 1)) @ torch.linspace(0, 1, 16)[None]  # origin
        loss = 128 * (model(angles.float().sin()) - angles.float()[:, :1].cos()).square().mean()
        loss.backward()
        return loss

    for _ in range(5):
        optimizer.step(closure)
    return model[0].bias.tolist()


@faulty
def a_norm_overflows_in_fp16_training(fixed):
    model = mlp(outputs=16)
    head = nn.Linear(16, 1)
    both = nn.ModuleList([model, head])

    def loss():
        with torch.autocast("cpu", torch.float16):
            hidden = model(torch.randn(16, 8)) * 800
        hidden = hidden.float() if fixed else hidden
        squares = (hidden * hidden).sum(-1, keepdim=True)  # origin
        return (head((hidden / squares.sqrt()).float()) - 1).square().mean()

    return fit(both, loss)


@faulty
def an_average_outside_the_model_stalls(fixed):
    model = mlp()
    average = copy.deepcopy(model).to(torch.float32 if fixed else torch.bfloat16)
    for weight in model.parameters():
        weight.data *= -1
    for _ in range(80):
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.data.mul_(0.999).add_(fast.data.to(slow.dtype), alpha=0.001)  # origin
    with torch.no_grad():
        return average(torch.randn(64, 8).to(average[0].weight.dtype)).tolist()


@healthy
def a_target_network_follows_quickly():
    model = mlp().bfloat16()
    target = copy.deepcopy(model).requires_grad_(False)

    def loss():
        with torch.no_grad():
            torch._foreach_lerp_(list(target.parameters()), list(model.parameters()), 0.2)
            model[0].weight.clamp_(-0.5, 0.5)
        x = torch.randn(32, 8).bfloat16()
        return (model(x) - x[:, :1] - 0.5 * target(x.flip(1))).square().mean()

    return fit(model, loss, steps=20)


@healthy
def a_scaler_skips_and_clips():
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, foreach=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    norms = []
    for _ in range(12):
        x = torch.randn(16, 8)
        with torch.autocast("cpu", torch.float16):
            loss = F.mse_loss(model(x), x.sum(1, keepdim=True))
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        norms.append(str(nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)))
        scaler.step(optimizer)
        scaler.update()
    return norms


@healthy
def numbers_near_zero_are_logged():
    model = nn.Sequential(mlp(outputs=16), nn.LayerNorm(16)).bfloat16()
    twin = copy.deepcopy(model).float()
    logged = []
    for _ in range(10):
        x = torch.randn(16, 8)
        with torch.no_grad():
            ours, theirs = model(x.bfloat16()), twin(x)
        kl = F.kl_div(ours.log_softmax(-1).float(), theirs.softmax(-1), reduction="batchmean")
        logged += [ours.mean().item(), ours.sum().item(), (ours - theirs).abs().max().item(), kl.item()]
        logged += [(1 - F.cosine_similarity(ours, theirs.bfloat16())).mean().item(), (ours - theirs).numpy().max()]
    return logged


@healthy
def a_hinge_on_single_samples():
    model = mlp().bfloat16()
    right = []

    def loss():
        x = torch.randn(1, 8)
        margin = model(x.bfloat16()) * x[:, :1].sign()
        right.append((margin > 0).float().mean().item())
        return F.relu(0.2 - margin).sum() + 0.01 * margin.abs().sum()

    return fit(model, loss, steps=40), right


@healthy
def a_fit_converges():
    model = nn.Linear(4, 1).bfloat16()
    x = torch.randn(64, 4).bfloat16()
    return fit(model, lambda: (model(x) - x.sum(1, keepdim=True)).square().mean(), steps=40, lr=0.3)


@healthy
def a_classifier_becomes_sure():
    model = mlp(outputs=4)
    labels = torch.arange(4).repeat(8)
    x = 4 * F.one_hot(labels, 8).float()

    def loss():
        with bf16():
            return F.cross_entropy(model(x), labels)

    return fit(model, loss, steps=30, lr=1.0)


@healthy
def a_student_starts_as_its_teacher():
    student = mlp(outputs=8)
    teacher = copy.deepcopy(student).requires_grad_(False)

    def loss():
        x = torch.randn(32, 8)
        with bf16():
            logits = student(x)
        return F.kl_div(logits.float().log_softmax(-1), teacher(x).softmax(-1), reduction="batchmean")

    return fit(student, loss)


@healthy
def a_convolution_with_dropout_and_batch_norm():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout(0.3)
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(72, 5)).bfloat16()
    losses = fit(model, lambda: F.cross_entropy(model(torch.randn(8, 3, 8, 8).bfloat16()), torch.randint(5, [8])))
    with torch.inference_mode():
        return losses, model.eval()(torch.randn(200, 3, 8, 8).bfloat16()).max(1).indices.tolist()


@healthy
def attention_with_a_mask_and_checkpoints():
    block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    mask = torch.full([6, 6], -1e4).triu(1)

    def loss():
        x = torch.randn(4, 6, 16, requires_grad=True)
        with bf16():
            y = torch.utils.checkpoint.checkpoint(block, x, mask, use_reentrant=False)
        return (y.float() - x.roll(1, 1)).square().mean()

    losses = fit(block, loss, steps=4)
    with torch.no_grad():
        return losses, block.eval().bfloat16()(torch.randn(4, 6, 16).bfloat16()).tolist()


@healthy
def tokens_are_sampled_into_a_cache():
    model = nn.Sequential(nn.Embedding(50, 16), nn.LSTM(16, 16)).bfloat16()
    head = nn.Linear(16, 50).bfloat16()
    cache = torch.zeros(12, 8, 16, dtype=torch.bfloat16)
    token = torch.zeros(8, dtype=torch.long)
    with torch.no_grad():
        for at in range(12):
            cache[at] = model(token[None])[0][0]
            scores, order = head(cache[: at + 1].mean(0)).sort(descending=True)
            scores[scores.softmax(-1).cumsum(-1) > 0.9] = -torch.inf
            token = order.gather(1, torch.multinomial(scores.float().softmax(-1), 1))[:, 0]
    return token.tolist()


@healthy
def a_kernel_writes_unseen():
    model = mlp(outputs=8)
    totals = []
    for _ in range(5):
        with torch.no_grad(), bf16():
            result = model(torch.randn(16, 8)).float()
        result.numpy()[:] += 5
        totals.append(result.mean().item())
    return totals


@healthy
def a_gradient_penalty_and_two_optimizers():
    generator, critic = mlp(outputs=8), mlp()
    optimizers = [torch.optim.Adam(one.parameters(), 1e-3) for one in (critic, generator)]
    losses = []
    for step in range(8):
        real = torch.randn(32, 8, requires_grad=True)
        with bf16():
            fake, score = critic(generator(torch.randn(32, 8))).mean(), critic(real)
        (slope,) = torch.autograd.grad(score.sum(), real, create_graph=True)
        loss = -fake if step % 2 else fake - score.mean() + (slope.norm(dim=1) - 1).square().mean()
        optimizers[step % 2].zero_grad()
        loss.backward()
        optimizers[step % 2].step()
        losses.append(loss.item())
    return losses


@healthy
def ppo_reuses_its_rollouts():
    policy = mlp(outputs=6)
    optimizer = torch.optim.Adam(policy.parameters(), 3e-3)
    logged = []
    for _ in range(4):
        x, advantage = torch.randn(64, 8), torch.randn(64)
        advantage = (advantage - advantage.mean()) / advantage.std()
        with torch.no_grad(), bf16():
            before = torch.distributions.Categorical(logits=policy(x).float())
        actions = before.sample()
        for _ in range(3):
            with bf16():
                now = torch.distributions.Categorical(logits=policy(x).float())
            change = now.log_prob(actions) - before.log_prob(actions)
            loss = -torch.min(change.exp() * advantage, change.exp().clamp(0.8, 1.2) * advantage).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            logged += [loss.item(), change.mean().item(), ((change.exp() - 1).abs() > 0.02).float().mean().item()]
    return logged
