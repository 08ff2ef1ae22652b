# Table 1 of the RGML poster (Collas et al., EUSIPCO 2022), beside the published figures.
job: table1
data:
  root: data # Put vehicle.csv here, or let it be downloaded from OpenML.
table1:
  repeats: 200
  plot: table1.png
