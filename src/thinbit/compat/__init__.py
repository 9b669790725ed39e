"""Every use of a private name of torch, transformers, diffusers, accelerate or peft, and every monkeypatch."""
