"""The Batch API.

`router` stores a batch, and `service` has some frontend take it up. There `run` streams its file through `lines`,
has `client` send each request through the routes that live requests take, and stores the answers.
"""
