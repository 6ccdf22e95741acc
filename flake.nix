{
  description = "Mamba-2 (SSD) kernels for CUDA and ROCm, as a Hugging Face kernels bundle";

  # For `online` and `dev` alone. Nix fetches it only when one of them is asked for.
  inputs.nixpkgs.url = "github:NixOS/nixpkgs/ec1a11210589d294f0ac99d3290a27e6c73dfa1d";

  # nix/toolchain.lock pins the compilers, and `nix run .#prefetch` puts them in the store.
  outputs =
    { self, nixpkgs }:
    let
      lock = builtins.fromJSON (builtins.readFile ./nix/toolchain.lock);
      forEachSystem = outputs: builtins.mapAttrs (system: _: outputs system) lock;
      buildWith =
        options: system:
        import ./nix/bundle.nix {
          toolchain = import ./nix/toolchain.nix ({ inherit system; locked = lock.${system}; } // options);
        };
      forEachBuild = outputs: forEachSystem (system: outputs (buildWith { } system));

      # Links to the files in nix/. An app needs its string's context, or the evaluation cache hands out a path that
      # was collected, and Nix 2.8 aborts on a context that is a source. This builder is part of Nix, and needs no shell.
      scripts = derivation {
        name = "ssd-kernels-scripts";
        system = "builtin";
        builder = "builtin:buildenv";
        manifest = builtins.toFile "manifest.nix" "[ ]";
        derivations = "true 5 1 ${./nix}"; # active, priority, number of paths, paths
      };
    in
    {
      packages = forEachBuild (
        build:
        builtins.mapAttrs (_: target: build.bundle [ target ]) build.targetsByName
        // {
          default = build.bundle build.defaultTargets;
          all = build.bundle build.allTargets;
        }
      );

      checks = forEachBuild (build: {
        audit = build.audit (build.bundle build.defaultTargets);
      });

      # Under `packages` and `devShells`, these would make `nix flake check` fetch nixpkgs.
      legacyPackages = forEachSystem (
        system:
        let
          extras = import ./nix/with_nixpkgs.nix nixpkgs.legacyPackages.${system};
          build = buildWith { inherit (extras) obtain; } system;
        in
        {
          online = build.bundle build.defaultTargets;
          dev = extras.shell;
        }
      );

      apps = forEachSystem (_: {
        prefetch = {
          type = "app";
          program = "${scripts}/prefetch.py";
        };
      });
    };
}
