"""Sharded checkpoints: safetensors files under a manifest, for torch and JAX alike."""
