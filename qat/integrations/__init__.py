"""Lets transformers, TRL and PEFT open, train and save our models."""
