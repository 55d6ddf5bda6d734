import hydra
import lightning as L


@hydra.main(version_base="1.3", config_path=None, config_name="config")
def main(config):
    L.seed_everything(config.seed)
    model, data, trainer = (hydra.utils.instantiate(config[name]) for name in ("model", "data", "trainer"))
    trainer.fit(model, data)


main()
