# Unlabelled 224×224 crops of the two photos that scikit-learn ships, normalised for ImageNet.
factory:
  _target_: pipeline.examples.photos.crops
  count: 256
  size: 224
batch_size: 8
limit: null
