"""A Python package index in a folder, so that uv needs no network."""

import zipfile


class Index:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True)

    @staticmethod
    def variables(place):
        """Those that keep uv to an index that it finds at `place`."""
        return {
            "UV_DEFAULT_INDEX": f"file://{place}",
            "UV_OFFLINE": "1",
            "UV_PYTHON_DOWNLOADS": "never",
        }

    def serve(self, shed):
        """For the jobs of its user, and for a server that it starts."""
        for name in [name for name in shed.env if name.startswith("UV_")]:
            del shed.env[name]
        shed.env.update(self.variables(self.folder))

    def add(self, name, version="1.0", source="", needs=()):
        """A wheel with one module, which has VERSION, and a program that prints that."""
        info = f"{name}-{version}.dist-info"
        files = {
            f"{name}.py": f"VERSION = {version!r}\ndef main(): print(VERSION)\n{source}",
            f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
            + "".join(f"Requires-Dist: {other}\n" for other in needs),
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
            f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
            f"{info}/RECORD": "",
        }
        files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in files)
        wheel = self.folder / name / f"{name}-{version}-py3-none-any.whl"
        wheel.parent.mkdir(exist_ok=True)
        with zipfile.ZipFile(wheel, "w") as archive:
            for path, text in files.items():
                archive.writestr(path, text)
        links = (f'<a href="{one.name}">{one.name}</a>' for one in wheel.parent.glob("*.whl"))
        (wheel.parent / "index.html").write_text("".join(links))
        return wheel
