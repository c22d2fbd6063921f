"""Real PEFT adapters."""

import copy

import peft


def save_random_adapter(base, directory, **options):
    """Save a random adapter of `base` with PEFT, and return the merged model."""
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.1)
    model.save_pretrained(directory)
    return model.merge_and_unload().eval()
