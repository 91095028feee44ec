"""The Java programs that do Downbeat's work with other libraries."""

from collections.abc import Sequence
from pathlib import Path

from harness import Server, downloads
from harness.process import run

LIBRARIES = (
    *downloads.LOGGING,
    "com.github.kagkarlsson:db-scheduler:16.7.1",
    "com.zaxxer:HikariCP:7.1.0",
    "org.postgresql:postgresql:42.7.15",
    "org.apache.httpcomponents.client5:httpclient5:5.5",
    f"org.apache.kafka:kafka-streams:{downloads.KAFKA_VERSION}",
)


def class_path() -> str:
    """Compiled beforehand, so that the compiler is not part of a peer's memory."""
    jars = downloads.class_path("peers", *LIBRARIES)
    sources = sorted(Path(__file__).parent.glob("*.java"))
    version = "".join([jars, str(downloads.jdk()), *(source.read_text() for source in sources)])
    javac = (downloads.jdk() / "javac", "-proc:none", "-cp", jars, *sources)
    return f"{downloads.cached('peer-classes', version, lambda folder: run(*javac, '-d', folder))}:{jars}"


class Peer(Server):
    def __init__(self, main_class: str, *arguments: object) -> None:
        super().__init__()
        self._command = [downloads.jdk() / "java", "-XX:+UseParallelGC", "-cp", class_path(), main_class, *arguments]

    def command(self) -> Sequence[object]:
        return self._command

    def is_ready(self) -> bool:
        return "peer is ready" in self.log
