"""Pretrained encoders: whole studies, the speed of embedding, and fine-tuning."""
