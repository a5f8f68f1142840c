import pytest

from fedkeel.transport.proxies import Proxy


@pytest.mark.parametrize(
    ("address", "is_proxied"),
    [
        ("10.1.2.3:443", False),
        ("[fd00::1]:443", False),
        ("fl.inside.test:443", False),
        ("11.1.2.3:443", True),
        ("fl.test:443", True),
    ],
)
def test_no_proxy_takes_names_and_ranges(monkeypatch, address, is_proxied):
    monkeypatch.setenv("https_proxy", "http://127.0.0.1:9")
    monkeypatch.setenv("no_proxy", ".inside.test, 10.0.0.0/8,fd00::/8")
    assert (Proxy.for_reaching(address, None) is not None) is is_proxied


@pytest.mark.parametrize("entry", ["2001:db8::1", "[2001:db8::1]", "2001:db8::/32"])
def test_no_proxy_takes_an_ipv6_address_with_or_without_brackets(monkeypatch, entry):
    monkeypatch.setenv("https_proxy", "http://[::1]:9")
    monkeypatch.setenv("no_proxy", entry)
    assert Proxy.for_reaching("[2001:db8::1]:443", None) is None
    assert Proxy.for_reaching("[2001:db9::1]:443", None).address == "[::1]:9"
