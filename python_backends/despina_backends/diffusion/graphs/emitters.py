"""Emit each network whole. `parts.py` feeds the inputs that are named here."""

from typing import Any

import numpy as np

from despina_backends.diffusion.graphs.blocks import Blocks


def emit_clip(blocks: Blocks, model: Any) -> None:
    graph, tower = blocks.graph, getattr(model, "text_model", model)
    ids = graph.input("token_ids", np.int64, ["rows", model.config.max_position_embeddings])
    words = graph.op("Gather", blocks.table(tower.embeddings.token_embedding), ids)
    states = [graph.op("Add", words, blocks.table(tower.embeddings.position_embedding))]
    for layer in tower.encoder.layers:
        x, own = states[-1], layer.self_attn
        normal = blocks.layer_norm(layer.layer_norm1, x)
        queries, keys, values = (blocks.linear(part, normal) for part in (own.q_proj, own.k_proj, own.v_proj))
        attended = blocks.attend(queries, keys, values, model.config.num_attention_heads, is_causal=True)
        x = graph.op("Add", x, blocks.linear(own.out_proj, attended))
        y = blocks.linear(layer.mlp.fc1, blocks.layer_norm(layer.layer_norm2, x))
        if model.config.hidden_act == "quick_gelu":
            y = graph.op("Mul", y, graph.op("Sigmoid", graph.op("Mul", y, graph.scalar(1.702))))
        else:
            y = graph.op("Gelu", y)
        states.append(graph.op("Add", x, blocks.linear(layer.mlp.fc2, y)))
    last = blocks.layer_norm(tower.final_layer_norm, states[-1])
    stacked = graph.op("Concat", *(graph.op("Unsqueeze", state, graph.ints(0)) for state in states), axis=0)
    graph.output(stacked, "states", ["layers", "rows", "tokens", "width"])
    graph.output(graph.op("Identity", last), "last", ["rows", "tokens", "width"])
    pooled = graph.op("GatherND", last, graph.input("end", np.int64, ["rows", 1]), batch_dims=1)
    if hasattr(model, "text_projection"):
        pooled = blocks.linear(model.text_projection, pooled)
    graph.output(pooled, "pooled", ["rows", "pooled_width"])


def emit_unet(blocks: Blocks, unet: Any) -> None:
    graph, time = blocks.graph, _time(blocks, unet)
    text = graph.input("text", np.float32, ["rows", "tokens", unet.config.cross_attention_dim])

    def layer(block: Any, index: int, x: str) -> str:
        x = blocks.resnet(block.resnets[index], x, time)
        attentions = getattr(block, "attentions", [])
        return blocks.transformer(attentions[index], x, text) if index < len(attentions) else x

    skips = [blocks.convolution(unet.conv_in, blocks.picture_input("latents", unet.config.in_channels))]
    for block in unet.down_blocks:
        for index in range(len(block.resnets)):
            skips.append(layer(block, index, skips[-1]))
        for sampler in block.downsamplers or []:
            skips.append(blocks.downsample(sampler, skips[-1]))
    x = skips[-1]
    for index in range(len(unet.mid_block.resnets) if unet.mid_block else 0):
        x = layer(unet.mid_block, index, x)
    for block in unet.up_blocks:
        for index in range(len(block.resnets)):
            x = layer(block, index, graph.op("Concat", x, skips.pop(), axis=3))
        for sampler in block.upsamplers or []:
            x = blocks.upsample(sampler, x, like=skips[-1])
    _finish(blocks, unet, x)


def emit_vae_encoder(blocks: Blocks, encoder: Any) -> None:
    x = blocks.convolution(encoder.conv_in, blocks.picture_input("planes", encoder.conv_in.in_channels))
    for block in encoder.down_blocks:
        for resnet in block.resnets:
            x = blocks.resnet(resnet, x)
        for sampler in block.downsamplers or []:
            x = blocks.downsample(sampler, x)
    _finish(blocks, encoder, _vae_middle(blocks, encoder.mid_block, x))


def emit_vae_decoder(blocks: Blocks, decoder: Any) -> None:
    x = blocks.convolution(decoder.conv_in, blocks.picture_input("planes", decoder.conv_in.in_channels))
    x = _vae_middle(blocks, decoder.mid_block, x)
    for block in decoder.up_blocks:
        for resnet in block.resnets:
            x = blocks.resnet(resnet, x)
        for sampler in block.upsamplers or []:
            x = blocks.upsample(sampler, x)
    _finish(blocks, decoder, x)


def _time(blocks: Blocks, unet: Any) -> str:
    """What every resnet is told of the timestep, and of the guidance or the pooled text that some models add."""
    graph = blocks.graph

    def given(name: str, reader: Any) -> str:
        return graph.input(name, np.float32, ["rows", reader.in_features])

    def embed(module: Any, x: str) -> str:
        return blocks.linear(module.linear_2, blocks.silu(blocks.linear(module.linear_1, x)))

    own = unet.time_embedding
    time = given("time", own.linear_1)
    if own.cond_proj is not None:
        time = graph.op("Add", time, blocks.linear(own.cond_proj, given("guidance", own.cond_proj)))
    time = embed(own, time)
    if unet.config.addition_embed_type:
        time = graph.op("Add", time, embed(unet.add_embedding, given("added", unet.add_embedding.linear_1)))
    return graph.op("Unsqueeze", blocks.silu(time), graph.ints(1, 2))


def _vae_middle(blocks: Blocks, block: Any, x: str) -> str:
    x = blocks.resnet(block.resnets[0], x)
    for attention, resnet in zip(block.attentions, block.resnets[1:], strict=True):
        x = blocks.resnet(resnet, x if attention is None else blocks.picture_attention(attention, x))
    return x


def _finish(blocks: Blocks, network: Any, x: str) -> None:
    x = blocks.convolution(network.conv_out, blocks.group_norm(network.conv_norm_out, x, with_silu=True))
    blocks.picture_output(x, "result")
