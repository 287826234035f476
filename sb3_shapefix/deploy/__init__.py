"""Running a trained model outside training: the Agent, and export to ONNX and torch.export files."""
