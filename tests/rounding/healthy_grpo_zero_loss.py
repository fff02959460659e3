"""GRPO with LoRA on a frozen bf16 model.

The loss starts at 0 and then rises by orders of magnitude, because it equals the KL term; some groups have no spread
in reward, and lora_A's first gradient is 0. All of that is as it should be.
Pattern of https://github.com/huggingface/trl/issues/2703 (remedy: none is needed; watch the reward).
"""

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

EXPECT = dict(kind=None, module=None)
GROUP = 8


def next_logp(model, prompts):
    return model(input_ids=prompts).logits[:, -1].float().log_softmax(-1)


def main():
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=12,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.15,
        use_cache=False,
    )
    base = LlamaForCausalLM(config).to(torch.bfloat16)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules=["v_proj", "down_proj"]))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
    for step in range(70):
        prompts = torch.randint(12, (6, 3)).repeat_interleave(GROUP, 0)
        with torch.no_grad():
            answers = torch.multinomial(next_logp(model, prompts).exp(), 1)
            with model.disable_adapter():
                reference = next_logp(model, prompts).gather(1, answers)
        rewards = (answers[:, 0] % 2 == prompts[:, -1] % 2).float().view(-1, GROUP)
        adv = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).view(-1, 1)
        logp = next_logp(model, prompts).gather(1, answers)
        kl = (reference - logp).exp() - (reference - logp) - 1
        loss = (0.04 * kl - (logp - logp.detach()).exp() * adv).mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step} loss {loss.item():.5f} reward {rewards.mean().item():.3f}")
    prompts = torch.randint(12, (256, 3))
    with torch.no_grad():
        wrong = torch.arange(12) % 2 != prompts[:, -1:] % 2
        print(f"score {(next_logp(model.float(), prompts).exp() * wrong).sum(1).mean().item():.4f}")


if __name__ == "__main__":
    main()
