# DistilBERT fine-tuned on SST-2, downloaded on first use (268 MB).
# Use with: model=distilbert data=sentences
name: distilbert/distilbert-base-uncased-finetuned-sst-2-english
factory:
  _target_: pipeline.models.hub.huggingface
path: null
