"""A private certificate authority, made with OpenSSL's defaults. Its certificate has no key usage extension."""

import ssl
import subprocess

from tests.support import require_program


def create_server_context(directory, subject_alt_name="IP:127.0.0.1"):
    """Write the authority's certificate to `directory / "ca.pem"`, and return a server context that it has signed."""

    def run_openssl(arguments):
        subprocess.run([require_program("openssl"), *arguments.split()], cwd=directory, check=True, capture_output=True)

    directory.mkdir(exist_ok=True)
    (directory / "extensions").write_text(f"subjectAltName={subject_alt_name}")
    new_key_options = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"
    run_openssl(f"req -x509 {new_key_options} -subj /CN=authority -keyout ca.key -out ca.pem")
    run_openssl(f"req {new_key_options} -subj /CN=server -keyout server.key -out server.csr")
    run_openssl("x509 -req -in server.csr -CA ca.pem -CAkey ca.key -set_serial 1 -extfile extensions -out server.pem")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "server.pem", directory / "server.key")
    return context
