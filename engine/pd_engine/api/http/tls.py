"""The API port's certificate, which follows its files without a restart."""

import asyncio
import logging
import ssl
from pathlib import Path

from pd_engine.protocol.errors import Cause, FatalError

log = logging.getLogger(__name__)

POLL_SECONDS = 1


class Certificate:
    """A change applies to new connections. Files that cannot be used change nothing."""

    def __init__(self, chain_file: str, key_file: str) -> None:
        """An empty `key_file` means that the key is in the same file as the chain."""
        self._files = Path(chain_file), Path(key_file or chain_file)
        self._seen = self._read()
        try:
            self._current = self._load()
        except OSError as error:
            raise FatalError(Cause.INVALID_SETTINGS, self._describe(error)) from None
        # A listener keeps one context for good, so each handshake moves on to the current one.
        self.context = self._current
        self.context.sni_callback = self._use_current

    async def follow(self) -> None:
        """Runs until it is cancelled."""
        last = self._seen
        while True:
            await asyncio.sleep(POLL_SECONDS)
            contents = await asyncio.to_thread(self._read)
            # Waiting for two equal readings passes over a pair of which one half has been replaced.
            if contents == last != self._seen:
                self._seen = contents
                try:
                    self._current = await asyncio.to_thread(self._load)
                    log.info("serving the new TLS certificate in %s", self._files[0])
                except OSError as error:
                    log.warning("%s; keeping the last good one", self._describe(error))
            last = contents

    def _read(self) -> list[bytes] | None:
        try:
            return [file.read_bytes() for file in self._files]
        except OSError:
            return None

    def _load(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.set_alpn_protocols(["http/1.1"])
        # Without a password, OpenSSL would ask the terminal for that of an encrypted key.
        context.load_cert_chain(*self._files, password="")
        return context

    def _use_current(self, connection: ssl.SSLObject | ssl.SSLSocket, *_: object) -> None:
        connection.context = self._current

    def _describe(self, error: OSError) -> str:
        reason = error.strerror
        if isinstance(error, ssl.SSLError):
            reason = "they must be a PEM certificate and its own private key, not encrypted"
        chain, key = self._files
        return f"cannot use the TLS certificate {chain} with the key {key}: {reason}"
