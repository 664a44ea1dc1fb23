"""Hugging Face model folders: their configs, weights, tokenizers and chat templates.

It may import `data`, `grading`, `outputs`, `training` and `fast`. The transformer itself is in model.py.
"""
