# English review sentences, written and labelled by a language model. The model's tokenizer reads
# them. Use with: model=distilbert data=sentences
factory: pipeline.examples.sentences.reviews
label: sentiment  # 0 is negative and 1 positive. Set it to null for a model of another task
max_length: 32
batch_size: 8
limit: null
