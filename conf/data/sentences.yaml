# English review sentences, written and labelled by a language model. The model's tokenizer reads
# them. Use with: model=distilbert data=sentences
factory: pipeline.examples.sentences.reviews
label: sentiment
require_labels: false  # run without labels if the model's classes are not negative and positive
max_length: 32
batch_size: 8
limit: null
