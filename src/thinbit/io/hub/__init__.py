"""Models as transformers and diffusers store them: configs, classes and tensor names."""
