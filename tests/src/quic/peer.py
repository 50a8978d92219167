"""The program behind aioquic.rs. A client sends each line of its input on a stream of its own."""

import asyncio
import sys

from aioquic.asyncio import connect, serve
from aioquic.quic.configuration import QuicConfiguration
from aioquic.quic.packet import QuicProtocolVersion

role, name, alpn, host, port = sys.argv[1:]


async def server():
    async def answer(reader, writer):
        writer.write(name.encode() + b" " + await reader.read())
        writer.write_eof()

    tasks = []
    config = QuicConfiguration(is_client=False, alpn_protocols=[alpn])
    config.load_cert_chain("site.pem", "site.key")
    await serve(
        host,
        int(port),
        configuration=config,
        retry=True,
        stream_handler=lambda *stream: tasks.append(asyncio.create_task(answer(*stream))),
    )
    print("ready", file=sys.stderr, flush=True)
    await asyncio.Future()


async def client():
    version = QuicProtocolVersion["VERSION_" + role[-1]]
    config = QuicConfiguration(alpn_protocols=[alpn], server_name=name, supported_versions=[version])
    config.load_verify_locations("ca.pem")
    async with connect(host, int(port), configuration=config) as connection:
        while line := await asyncio.to_thread(sys.stdin.buffer.readline):
            reader, writer = await connection.create_stream()
            writer.write(line)
            writer.write_eof()
            print((await reader.read()).decode(), end="", flush=True)


asyncio.run(server() if role == "serve" else client())
