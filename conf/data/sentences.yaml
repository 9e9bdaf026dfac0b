# English review sentences, written and labelled by a language model. The model's tokenizer reads
# them. Use with: model=distilbert data=sentences
factory: pipeline.examples.sentences.reviews
label: sentiment
require_labels: false  # a model with no classes named negative and positive gets no labels
max_length: 32
batch_size: 8
limit: null
