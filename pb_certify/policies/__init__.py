"""Policies of every kind: saved, learned from logs, in the user's code, and in ONNX files."""
