"""`patch`: quantised experts and unmerged adapters for models of transformers and PEFT."""
