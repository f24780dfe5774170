"""Losses and the training loop for float training, distillation and QAT."""
